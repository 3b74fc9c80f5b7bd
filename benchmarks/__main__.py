"""Run bayesuq beside its peers and print the ratios: `python -m benchmarks [SUITE ...]`.

A suite is a module of `benchmarks.suites`. Its `run()` yields a row for each measurement, and its
`summarise(table)` turns the rows into the tables of docs/performance.md.
"""

import argparse
import pkgutil
import shutil
from importlib import import_module

import pandas as pd

from benchmarks import suites
from benchmarks.harness import KEPT, ROOT

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
# Those whose figures the manual gives. The others run only when they are named.
PUBLISHED = ["mixed", "scaling", "nuts", "refit", "densities", "online_conformal"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--saved", action="store_true", help="print the saved results; run nothing")
    parser.add_argument("--resume", action="store_true", help="go on with a run that was stopped")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if not options.resume and not options.saved:
        shutil.rmtree(KEPT, ignore_errors=True)
    for name in options.suites or PUBLISHED:
        suite = import_module(f"benchmarks.suites.{name}")
        path = ROOT / "benchmarks" / "results" / f"{name}.csv"
        if not options.saved:
            rows = []
            for row in suite.run():
                rows.append(row)
                pd.DataFrame(rows).to_csv(path, index=False, float_format="%.5g")
        print(f"\n## {name}\n")
        if not path.exists():
            print("No results are saved.")
            continue
        for table in suite.summarise(pd.read_csv(path)):
            print(table.to_markdown(floatfmt=".3g"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
