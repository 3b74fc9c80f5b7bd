"""Smallest bulk ESS per CPU second, cold and compiled, beside NumPyro, nutpie and CmdStan."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import samplers, stan_sampler
from benchmarks.harness import measure, timed
from benchmarks.posteriors import REFERENCES, load, reference

POSTERIORS = (*REFERENCES, "radon")
PEERS = ("numpyro", "nutpie", "cmdstan")
CAP_SECONDS = 150
MAX_MEAN_ERROR, MAX_SD_FACTOR = 0.25, 1.25


def long_run(name: str) -> dict:
    """A stand-in for reference draws, where posteriordb has none."""
    samplers.prepare("numpyro")
    draws = samplers.run_numpyro(*load(name), 99, dense_mass=False, num_warmup=2000)
    return {"moments": samplers.moments(draws, (0, 1))}


def _summary(draws: dict[str, np.ndarray]) -> dict:
    ess = samplers.smallest_ess(draws, diagnose=False)
    return {"ess": ess, "moments": samplers.moments(draws, (0, 1))}


def contest(contestant: str, name: str) -> dict:
    """Two seeds in one process: the first compiles, and the second need not."""
    model, data = load(name)
    if contestant == "cmdstan":
        # As its users run it: compiled once beforehand, which takes about 20 seconds a model.
        draws, times = stan_sampler.sample(f"posteriordb/{name}", data, 1, metric="dense_e")
        return {"runs": [{"call": "compiled", **times, **_summary(draws)}]}
    sample, runs = samplers.prepare(contestant), []
    for seed, call in enumerate(("first", "compiled")):
        with timed() as times:
            draws = sample(model, data, seed)
            if contestant != "bayesuq":
                samplers.smallest_ess(draws, diagnose=True)
        runs.append({"call": call, **times, **_summary(draws)})
    return {"runs": runs}


def run() -> Iterator[dict]:
    for name in POSTERIORS:
        known = name in REFERENCES
        truth = (
            samplers.moments(reference(name), 0) if known else measure(long_run, name)["moments"]
        )
        stan_sampler.compiled(f"posteriordb/{name}")
        for contestant in ("bayesuq", *PEERS):
            found = measure(contest, contestant, name, cap=CAP_SECONDS)
            for row in found.get("runs", [found]):
                if "moments" in row:
                    row |= samplers.errors(row.pop("moments"), truth)
                    row["right"] = (
                        row["mean_error"] <= MAX_MEAN_ERROR and row["sd_factor"] <= MAX_SD_FACTOR
                    )
                yield {
                    "posterior": name,
                    "contestant": contestant,
                    "status": found["status"],
                    **row,
                }


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    counted = table[table["right"].eq(True)].assign(rate=lambda t: t["ess"] / t["cpu_seconds"])
    for call, rows in counted.groupby("call", sort=False):
        rates = rows.pivot_table("rate", "posterior", "contestant", sort=False)
        ratios = rates.drop(columns="bayesuq").rdiv(rates["bayesuq"], axis=0).add_prefix("over ")
        shown = rates.join(ratios).rename_axis(f"ESS per CPU second, {call}")
        shown.loc["geometric mean"] = np.exp(np.log(ratios).mean())
        yield shown
    left_out = table[~table["right"].eq(True)].set_index("posterior")
    if len(left_out):
        yield left_out[["contestant", "call", "status", "mean_error", "sd_factor"]]
