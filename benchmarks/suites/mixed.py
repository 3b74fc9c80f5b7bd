"""Textbook mixed, spatial and state-space models, beside samplers and point estimates.

It needs `Rscript` on PATH, with lme4 and glmmTMB from conda-forge or Debian.
"""

import subprocess
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from benchmarks import datasets, mixed, samplers, stan_sampler
from benchmarks.harness import measure, timed
from benchmarks.ratios import against_best_peer

# Stan's chains, and the draws in each after 1,000 of warm-up. These runs are the references too.
# It would take hours on insteval, where "auto" is exact up to its weights and stands in.
STAN = {"sleepstudy": (4, 1000), "sids": (4, 1000), "verbagg": (2, 1000), "trend": (1, 1000)}
METRICS = {
    "sleepstudy": ("diag_e", "dense_e"),
    "sids": ("diag_e",),
    "verbagg": ("diag_e",),
    "trend": ("dense_e",),
}
SEEDS = {"sleepstudy": 3, "sids": 3, "verbagg": 3, "trend": 1, "insteval": 1}
FORMULAS = {
    "sleepstudy": ("Reaction ~ Days + (Days | Subject)", "gaussian"),
    "verbagg": ("r2 == 'Y' ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", "binomial"),
    "insteval": ("y ~ service + (1 | s) + (1 | d) + (1 | dept)", "gaussian"),
}
CAP_SECONDS = 1500


def ours(name: str, method: str, seeds: int) -> dict:
    """The first seed pays for compilation, and the others do not."""
    samplers.prepare("bayesuq")
    import bayesuq as bq

    model, data = mixed.load(name)
    runs = []
    for seed in range(seeds):
        with timed() as times:
            posterior = bq.fit(model, data, method, seed=seed, progress=False)
        draws = {
            site: values.reshape(4, -1, *values.shape[1:])
            for site, values in posterior.draws.items()
            if site != "correlation"
        }
        heading = {
            "call": "compiled" if seed else "first",
            "verdict": posterior.diagnostics.verdict,
        }
        runs.append({**heading, **times, **samplers.summary(draws)})
    return {"runs": runs}


def numpyro_peer(name: str, settings: dict, sites: list[str]) -> dict:
    from numpyro import handlers
    from numpyro.infer.reparam import LocScaleReparam

    model, data = mixed.load(name)
    data = {
        key: value.to_numpy() if hasattr(value, "index") else value for key, value in data.items()
    }
    fixed = {key: data.pop(key) for key in ("groups", "sizes") if key in data}
    # The pairs of sleepstudy are pinned down well enough to stay centred.
    effects = dict.fromkeys(fixed.get("groups", ()), LocScaleReparam(0))
    moved = handlers.reparam(lambda **given: model(**given, **fixed), effects)
    return {"runs": samplers.first_and_compiled("numpyro", moved, data, sites, **settings)}


def stan(name: str, contestant: str, metric: str) -> dict:
    data = mixed.load(name)[1]
    if groups := data.pop("groups", None):
        data = {"x": data["x"], "y": data["y"] * 1, "person": groups["id"], "item": groups["item"]}
    chains, count = STAN[name]
    arrays = {key: np.asarray(value) for key, value in data.items()}
    settings = {"chains": chains, "metric": metric}
    if contestant == "cmdstan":
        draws, costs = stan_sampler.sample(name, arrays, 0, iter_sampling=count, **settings)
    else:
        draws, costs = stan_sampler.interpret(name, arrays, 1, samples=count, **settings)
    return {"call": "compiled", **costs, **samplers.summary(draws)}


def gpboost_estimate(name: str) -> dict:
    import gpboost

    data = mixed.load(name)[1]
    likelihood = "gaussian" if FORMULAS[name][1] == "gaussian" else "bernoulli_logit"
    with timed() as times:
        model = gpboost.GPModel(group_data=pd.DataFrame(data["groups"]), likelihood=likelihood)
        model.fit(data["y"].to_numpy(float), data["x"])
    return times


def point_estimate(name: str, package: str) -> dict:
    formula, family = FORMULAS[name]
    plain = "lmer(model, rows)" if family == "gaussian" else f"glmer(model, rows, {family})"
    call = plain if package == "lme4" else f"glmmTMB(model, rows, {family})"
    script = (
        f"library({package}); rows <- read.csv(file('stdin')); model <- {formula}; "
        f"cat(sum(system.time({call})[1:2]))"
    )
    table = datasets.mixed_table(name).to_csv(index=False)
    done = subprocess.run(
        ["Rscript", "-e", script], input=table, capture_output=True, text=True, check=True
    )
    return {"cpu_seconds": float(done.stdout)}


def run() -> Iterator[dict]:
    for name, seeds in SEEDS.items():
        auto = measure(ours, name, "auto", seeds, cap=CAP_SECONDS)
        truth = auto["runs"][0]["moments"]
        for contestant, metric in product(("cmdstan", "stanli"), METRICS.get(name, ())):
            found = measure(stan, name, contestant, metric, cap=CAP_SECONDS)
            truth = found["moments"] if contestant == "cmdstan" else truth
            yield from samplers.judged(name, contestant, {"metric": metric}, found, truth)
        yield from _ours_judged(name, "auto", auto, truth)
        yield from _ours_judged(
            name, "bayesuq", measure(ours, name, "nuts", seeds, cap=CAP_SECONDS), truth
        )
        yield from numpyro_rows(name, truth)
        for package in ("lme4", "glmmTMB") if name in FORMULAS else ():
            yield {"model": name, "contestant": package, **measure(point_estimate, name, package)}
        if name in ("verbagg", "insteval"):
            yield {"model": name, "contestant": "gpboost", **measure(gpboost_estimate, name)}


def numpyro_rows(name: str, truth: dict) -> Iterator[dict]:
    """NumPyro has no expert's form for the others, short of writing what Stan's programs do."""
    for settings in samplers.SETTINGS["numpyro"] if name in ("sleepstudy", "verbagg") else ():
        if name == "sleepstudy" or not any(settings.values()):
            found = measure(numpyro_peer, name, settings, list(truth), cap=CAP_SECONDS)
            yield from samplers.judged(name, "numpyro", settings, found, truth)


def _ours_judged(name: str, contestant: str, found: dict, truth: dict) -> Iterator[dict]:
    for row in samplers.judged(name, contestant, {}, found, truth):
        yield row | {"peak_mb": found.get("peak_mb")}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    samples = table[table["contestant"].isin(["bayesuq", "cmdstan", "stanli", "numpyro"])]
    # Stan's programs compile nothing in a run, so one stands against both kinds of call.
    first = samples[samples["contestant"].isin(["cmdstan", "stanli"])].assign(call="first")
    yield from against_best_peer(pd.concat([first, samples]))
    columns = ["contestant", "call", "verdict", "cpu_seconds", "mean_error", "sd_factor", "peak_mb"]
    yield table.set_index("model")[columns]
