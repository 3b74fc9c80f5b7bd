"""Smallest bulk ESS per CPU second, cold and compiled, beside NumPyro, nutpie and CmdStan."""

from collections.abc import Iterator

import pandas as pd

from benchmarks import samplers, stan_sampler
from benchmarks.harness import measure
from benchmarks.posteriors import REFERENCES, load, reference
from benchmarks.ratios import against_best_peer

# Each model has peers that end in a third of this, so those that it stops are not the best.
CAP_SECONDS = 60


def contest(contestant: str, settings: dict, name: str) -> dict:
    model, data = load(name)
    if contestant != "cmdstan":
        return {"runs": samplers.first_and_compiled(contestant, model, data, **settings)}
    # As its users run it: compiled once beforehand, which takes about 20 seconds a model.
    draws, times = stan_sampler.sample(f"posteriordb/{name}", data, 1, **settings)
    return {"runs": [{"call": "compiled", **times, **samplers.summary(draws)}]}


def run() -> Iterator[dict]:
    for name in REFERENCES:
        truth = samplers.moments(reference(name), 0)
        stan_sampler.compiled(f"posteriordb/{name}")
        for contestant, choices in samplers.SETTINGS.items():
            for settings in choices:
                found = measure(contest, contestant, settings, name, cap=CAP_SECONDS)
                yield from samplers.judged(name, contestant, settings, found, truth)


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    yield from against_best_peer(table)
    in_jax = table[table["contestant"] != "cmdstan"]
    yield from against_best_peer(in_jax)
