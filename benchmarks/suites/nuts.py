"""Smallest bulk ESS per CPU second, cold and compiled, beside NumPyro, nutpie and CmdStan."""

from collections.abc import Iterator

import pandas as pd

from benchmarks import samplers, stan_sampler
from benchmarks.harness import measure
from benchmarks.posteriors import REFERENCES, load, reference
from benchmarks.ratios import against_best_peer

POSTERIORS = (*REFERENCES, "radon")
CAP_SECONDS = 150


def long_run(name: str) -> dict:
    """A stand-in for reference draws, where posteriordb has none."""
    samplers.prepare("numpyro")
    draws = samplers.run_numpyro(*load(name), 99, dense_mass=False, num_warmup=2000)
    return {"moments": samplers.moments(draws, (0, 1))}


def contest(contestant: str, settings: dict, name: str) -> dict:
    model, data = load(name)
    if contestant != "cmdstan":
        return {"runs": samplers.first_and_compiled(contestant, model, data, **settings)}
    # As its users run it: compiled once beforehand, which takes about 20 seconds a model.
    draws, times = stan_sampler.sample(f"posteriordb/{name}", data, 1, **settings)
    return {"runs": [{"call": "compiled", **times, **samplers.summary(draws)}]}


def run() -> Iterator[dict]:
    for name in POSTERIORS:
        known = name in REFERENCES
        truth = (
            samplers.moments(reference(name), 0) if known else measure(long_run, name)["moments"]
        )
        stan_sampler.compiled(f"posteriordb/{name}")
        for contestant, choices in samplers.SETTINGS.items():
            for settings in choices:
                found = measure(contest, contestant, settings, name, cap=CAP_SECONDS)
                yield from samplers.judged(name, contestant, settings, found, truth)


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return against_best_peer(table)
