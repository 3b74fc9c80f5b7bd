"""Fit the generated models, and write the report: `python -m benchmarks.generated [MODEL ...]`.

Each result is saved as it ends, and a later run does only those that are missing. Models that are
named by their numbers are run again.
"""

import argparse
import shlex
import subprocess

import pandas as pd

from benchmarks.generated.report import write_report
from benchmarks.generated.trials import model_numbers, plan, run_trial
from benchmarks.harness import ROOT

FOLDER = ROOT / "reports" / "failures" / "generated"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generated")
    parser.add_argument("models", nargs="*", type=int, metavar="MODEL", help="run these again")
    options = parser.parse_args()
    path = FOLDER / "fits.csv"
    commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} rev-parse --short HEAD")
    FOLDER.mkdir(exist_ok=True)
    table = (
        pd.read_csv(path, dtype={"commit": str}) if path.exists() else pd.DataFrame({"model": []})
    )
    for number in options.models or sorted(set(model_numbers()) - set(table["model"])):
        fits = pd.DataFrame(run_trial(number, *plan(number))).assign(commit=commit)
        table = pd.concat([table[table["model"] != number], fits]) if len(table) else fits
        table.sort_values(["model", "respelt"]).to_csv(path, index=False, float_format="%.4g")
        print(number, *fits["verdict"], flush=True)
    write_report(pd.read_csv(path), FOLDER)


if __name__ == "__main__":
    main()
