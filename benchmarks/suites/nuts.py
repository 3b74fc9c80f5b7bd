"""Smallest bulk ESS per wall second, from a cold start, beside NumPyro, nutpie and CmdStan."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import samplers, stan_sampler
from benchmarks.harness import CAP_SECONDS, measure, timed
from benchmarks.posteriors import REFERENCES, load, reference

POSTERIORS = (*REFERENCES, "radon")
PEERS = ("numpyro", "numpyro_tuned", "nutpie", "cmdstan")
# A contestant runs with up to three seeds, until it has had this long.
ENOUGH_SECONDS = 4
MAX_MEAN_ERROR, MAX_SD_FACTOR = 0.25, 1.25


def long_run(name: str) -> dict:
    """A stand-in for reference draws, where posteriordb has none."""
    samplers.prepare("numpyro")
    model, data = load(name)
    draws = samplers.run_numpyro(samplers.default_mcmc(model, 5000), data, seed=99)
    return {"moments": samplers.moments(draws, (0, 1))}


def contest(contestant: str, name: str, seed: int) -> dict:
    model, data = load(name)
    if contestant == "cmdstan":
        # As its users run it: compiled once beforehand, which takes about 20 seconds a model.
        draws, times = stan_sampler.sample(f"posteriordb/{name}", data, seed, metric="dense_e")
        ess = samplers.smallest_ess(draws, diagnose=False)
        return {**times, "ess": ess, "moments": samplers.moments(draws, (0, 1))}
    sample = samplers.prepare(contestant)
    with timed() as times:
        draws = sample(model, data, seed)
        if contestant != "bayesuq":
            samplers.smallest_ess(draws, diagnose=True)
    ess = samplers.smallest_ess(draws, diagnose=False)
    return {**times, "ess": ess, "moments": samplers.moments(draws, (0, 1))}


def run() -> Iterator[dict]:
    for name in POSTERIORS:
        known = name in REFERENCES
        truth = (
            samplers.moments(reference(name), 0) if known else measure(long_run, name)["moments"]
        )
        for contestant in ("bayesuq", *PEERS):
            spent = 0.0
            for seed in range(3):
                row = measure(contest, contestant, name, seed)
                if "moments" in row:
                    row |= samplers.errors(row.pop("moments"), truth)
                    row["right"] = (
                        row["mean_error"] <= MAX_MEAN_ERROR and row["sd_factor"] <= MAX_SD_FACTOR
                    )
                yield {"posterior": name, "contestant": contestant, "seed": seed, **row}
                spent += row.get("seconds", CAP_SECONDS)
                if spent > ENOUGH_SECONDS:
                    break


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    counted = table[table["right"].eq(True)].assign(rate=lambda t: t["ess"] / t["seconds"])
    medians = counted.pivot_table(["rate", "seconds"], "posterior", "contestant", "median")
    rates = medians["rate"].reindex(index=POSTERIORS, columns=["bayesuq", *PEERS])
    ratios = pd.DataFrame(
        {
            "bayesuq, seconds": medians["seconds"]["bayesuq"],
            **{f"{name}, ESS/s": rates[name] for name in rates},
            "over numpyro": rates["bayesuq"] / rates["numpyro"],
            "over the best JAX peer": rates["bayesuq"] / rates[list(PEERS[:-1])].max(axis=1),
            "over cmdstan, already compiled": rates["bayesuq"] / rates["cmdstan"],
        }
    ).loc[list(POSTERIORS)]
    ratios.loc["geometric mean"] = np.exp(np.log(ratios.filter(like="over")).mean())
    yield ratios
    left_out = table[~table["right"].eq(True)].set_index("posterior")
    if len(left_out):
        yield left_out[["contestant", "seed", "status", "mean_error", "sd_factor"]]
