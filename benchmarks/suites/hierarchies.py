"""Centred hierarchies at the defaults, beside CmdStan in both forms, NumPyro and nutpie."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks import hierarchies, samplers, stan_sampler
from benchmarks.harness import measure, timed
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
GROUP_COUNTS = (1000, 10_000)
CAP_SECONDS = 1200


def _summary(draws: dict[str, np.ndarray]) -> dict:
    ess = samplers.smallest_ess(draws, diagnose=False)
    return {"ess": ess, "moments": samplers.moments(draws, (0, 1))}


def ours(name: str, method: str, seeds: int) -> dict:
    """The first seed pays for compilation, and the others do not."""
    samplers.prepare("bayesuq")
    import bayesuq as bq

    runs = []
    for seed in range(seeds):
        with timed() as times:
            posterior = bq.fit(*hierarchies.load(name), method, seed=seed, progress=False)
        draws = {site: v.reshape(4, -1, *v.shape[1:]) for site, v in posterior.draws.items()}
        runs.append(
            {"seed": seed, "verdict": posterior.diagnostics.verdict, **times, **_summary(draws)}
        )
    return {"runs": runs}


def peer(contestant: str, name: str) -> dict:
    """One chain on the non-centred model. Compilation is counted, and is a few seconds."""
    from numpyro import handlers

    samplers.prepare(contestant)
    model, data = hierarchies.load(name)
    model = handlers.reparam(model, hierarchies.non_centring)
    with timed() as times:
        if contestant == "nutpie":
            draws = samplers.run_nutpie(model, data, 0, chains=1)
        else:
            draws = samplers.run_numpyro(model, data, 0, chains=1, dense_mass=False)
    return {**times, **_summary({s: v for s, v in draws.items() if not s.endswith("centered")})}


def many_groups(count: int) -> dict:
    samplers.prepare("bayesuq")
    import bayesuq as bq

    data = hierarchies.many_groups(count)
    with timed() as times:
        posterior = bq.fit(hierarchies.radon, data, progress=False)
    return {"verdict": posterior.diagnostics.verdict, **times}


def stan(name: str, centred: bool) -> dict:
    data = hierarchies.load(name)[1] | {"centred": int(centred)}
    draws, costs = stan_sampler.sample(name, data, 0, chains=STAN_CHAINS[name][not centred])
    return costs | _summary(draws)


def run() -> Iterator[dict]:
    for name in hierarchies.HIERARCHIES:
        rows = [{"contestant": "stan_non_centred", **stan(name, False)}]
        truth = long_stan_run(name)["moments"]
        rows.append({"contestant": "stan_centred", **stan(name, True)})
        for method, seeds in [("nuts", 3)] + [("nested_laplace", 1)] * (name in NESTED):
            found = measure(ours, name, method, seeds, cap=CAP_SECONDS)
            rows += [{"contestant": method, **each} for each in found.get("runs", [found])]
        for contestant in "numpyro", "nutpie":
            rows.append({"contestant": contestant, **measure(peer, contestant, name)})
        for row in rows:
            errors = samplers.errors(row.pop("moments"), truth) if "moments" in row else {}
            yield {"model": name, **row, **errors}
    for count in GROUP_COUNTS:
        row = measure(many_groups, count, cap=CAP_SECONDS)
        yield {"model": f"{count} groups", "contestant": "nuts", **row}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    is_large = table["model"].str.endswith("groups")
    small = table[~is_large].assign(rate=lambda t: t["ess"] / t["cpu_seconds"])
    small.loc[small["contestant"].eq("nuts") & small["seed"].eq(0), "contestant"] = (
        "nuts, compiling"
    )
    rates = small.pivot_table("rate", "model", "contestant", sort=False)
    better = rates[["stan_centred", "stan_non_centred"]].max(axis=1)
    rates = rates.drop(columns="nested_laplace").assign(
        over_stan=rates["nuts"] / better, over_stan_compiling=rates["nuts, compiling"] / better
    )
    rates.loc["geometric mean"] = np.exp(np.log(rates.filter(like="over")).mean())
    yield rates
    columns = ["contestant", "seed", "verdict", "cpu_seconds", "mean_error", "sd_factor"]
    yield small.dropna(subset="verdict").set_index("model")[columns]
    yield table[is_large].set_index("model")[["verdict", "seconds", "cpu_seconds", "peak_mb"]]
