"""Centred hierarchies at the defaults, beside CmdStan in both forms, NumPyro and nutpie."""

from collections.abc import Iterator
from itertools import product

import pandas as pd

from benchmarks import hierarchies, samplers, stan_sampler
from benchmarks.harness import measure, timed
from benchmarks.ratios import against_best_peer
from benchmarks.references import long_stan_run

# Chains of 1,000 draws after 1,000 of warm-up, centred and not. ESS per second hardly depends on
# their number, and the slow forms take many minutes each.
STAN_CHAINS = {
    "schools": (4, 4),
    "radon": (2, 2),
    "election": (1, 2),
    "irt": (2, 4),
    "volatility": (1, 2),
}
NESTED = ("schools", "radon", "election")
# The others have too many effects for a warm-up to estimate a dense mass matrix.
DENSE = ("schools", "election")
GROUP_COUNTS = (1000, 10_000)
CAP_SECONDS = 1200


def ours(name: str, method: str, seeds: int) -> dict:
    """The first seed pays for compilation, and the others do not."""
    samplers.prepare("bayesuq")
    import bayesuq as bq

    runs = []
    for seed in range(seeds):
        with timed() as times:
            posterior = bq.fit(*hierarchies.load(name), method, seed=seed, progress=False)
        draws = {site: v.reshape(4, -1, *v.shape[1:]) for site, v in posterior.draws.items()}
        heading = {
            "call": "compiled" if seed else "first",
            "verdict": posterior.diagnostics.verdict,
        }
        runs.append({**heading, **times, **samplers.summary(draws)})
    return {"runs": runs}


def peer(contestant: str, settings: dict, name: str, sites: list[str]) -> dict:
    """One chain on the non-centred model, judged on the `sites` of the centred one."""
    from numpyro import handlers

    model, data = hierarchies.load(name)
    model = handlers.reparam(model, hierarchies.non_centring)
    runs = samplers.first_and_compiled(contestant, model, data, sites, chains=1, **settings)
    return {"runs": runs}


def many_groups(count: int) -> dict:
    samplers.prepare("bayesuq")
    import bayesuq as bq

    data = hierarchies.many_groups(count)
    with timed() as times:
        posterior = bq.fit(hierarchies.radon, data, progress=False)
    return {"verdict": posterior.diagnostics.verdict, **times}


def stan(name: str, centred: bool, metric: str) -> dict:
    data = hierarchies.load(name)[1] | {"centred": int(centred)}
    draws, costs = stan_sampler.sample(
        name, data, 0, chains=STAN_CHAINS[name][not centred], metric=metric
    )
    return {"status": "finished", "call": "compiled", **costs, **samplers.summary(draws)}


def run() -> Iterator[dict]:
    for name in hierarchies.HIERARCHIES:
        truth = long_stan_run(name)["moments"]
        for centred, metric in product((False, True), ["diag_e"] + ["dense_e"] * (name in DENSE)):
            settings = {"centred": centred, "metric": metric}
            yield from samplers.judged(name, "cmdstan", settings, stan(name, **settings), truth)
        found = measure(ours, name, "nuts", 3, cap=CAP_SECONDS)
        yield from samplers.judged(name, "bayesuq", {}, found, truth)
        if name in NESTED:
            found = measure(ours, name, "nested_laplace", 1, cap=CAP_SECONDS)
            yield from samplers.judged(name, "nested_laplace", {}, found, truth)
        for contestant in "numpyro", "nutpie":
            for settings in samplers.SETTINGS[contestant]:
                if name in DENSE or not settings.get("dense_mass"):
                    found = measure(peer, contestant, settings, name, list(truth), cap=CAP_SECONDS)
                    yield from samplers.judged(name, contestant, settings, found, truth)
    for count in GROUP_COUNTS:
        row = measure(many_groups, count, cap=CAP_SECONDS)
        yield {"model": f"{count} groups", "contestant": "bayesuq", **row}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    is_large = table["model"].str.endswith("groups")
    small = table[~is_large]
    yield from against_best_peer(small[small["contestant"] != "nested_laplace"])
    columns = ["contestant", "call", "verdict", "cpu_seconds", "mean_error", "sd_factor"]
    yield small.dropna(subset="verdict").set_index("model")[columns]
    yield table[is_large].set_index("model")[["verdict", "seconds", "cpu_seconds", "peak_mb"]]
