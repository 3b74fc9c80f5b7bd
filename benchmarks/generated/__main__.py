"""Fit the generated models, and write the report: `python -m benchmarks.generated`.

The models' seed is a hash of the package's code. A check that is tuned on them changes that code,
so the next run meets other models, and no published rate comes from a model that shaped a check.
Each result is saved as it ends, and a later run of the same code does only those that are missing.

To look into a fault, give `--seed` and the models' numbers. Such runs are printed and not saved.
"""

import argparse
import subprocess

import pandas as pd

from benchmarks.generated.report import write_report
from benchmarks.generated.trials import model_numbers, plan, run_trial
from benchmarks.harness import ROOT

FOLDER = ROOT / "reports" / "failures" / "generated"


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def measure_blind(most: int = 100) -> None:
    if git("status", "--porcelain", "bayesuq"):
        raise SystemExit("Commit the changes in bayesuq/ first, since the seed is its hash.")
    seed, path = int(git("rev-parse", "HEAD:bayesuq")[:7], 16), FOLDER / "fits.csv"
    commit = git("rev-parse", "--short", "HEAD")
    FOLDER.mkdir(exist_ok=True)
    saved = pd.read_csv(path, dtype={"commit": str}).to_dict("records") if path.exists() else []
    fits = [fit for fit in saved if fit["seed"] == seed]
    for number in sorted(set(model_numbers(most)) - {fit["model"] for fit in fits}):
        records = run_trial(number, *plan(number), seed)
        records += run_trial(number, "auto", False, seed)
        fits += [record | {"seed": seed, "commit": commit} for record in records]
        pd.DataFrame(fits).to_csv(path, index=False, float_format="%.4g")
        print(number, *(record["verdict"] for record in records), flush=True)
    write_report(pd.read_csv(path), FOLDER, seed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generated")
    parser.add_argument("models", nargs="*", type=int, metavar="MODEL", help="print only these")
    parser.add_argument("--seed", type=int, help="print this seed's models, and save nothing")
    parser.add_argument("--most", type=int, default=100, help="models of each structure")
    options = parser.parse_args()
    if options.seed is None and not options.models:
        return measure_blind(options.most)
    for number in options.models or model_numbers():
        print(*run_trial(number, *plan(number), options.seed or 0), sep="\n", flush=True)


if __name__ == "__main__":
    main()
