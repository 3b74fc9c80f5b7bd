"""Textbook mixed, spatial and state-space models, centred, with their data.

model, data = load("insteval")
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.contrib.control_flow import scan

from benchmarks.datasets import mixed_table
from benchmarks.hierarchies import effect


def _fixed(x, scale=5):
    return x @ numpyro.sample("beta", dist.Normal(0, scale).expand([x.shape[1]]))


def _crossed(groups, sizes, scale):
    return sum(effect(name, sizes[name], 0, scale)[index] for name, index in groups.items())


def sleepstudy(x, subject, y=None, subjects=18):
    sd = numpyro.sample("sd", dist.HalfNormal(50).expand([2]))
    factor = sd[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    with numpyro.plate("subjects", subjects):
        a = numpyro.sample("a", dist.MultivariateNormal(0.0, scale_tril=factor))
    mean = _fixed(x, 500) + (a[subject] * x).sum(axis=1)
    numpyro.sample("obs", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(50))), obs=y)


def verbagg(x, groups, sizes, y=None):
    numpyro.sample("obs", dist.Bernoulli(logits=_fixed(x) + _crossed(groups, sizes, 2)), obs=y)


def insteval(x, groups, sizes, y=None):
    mean = _fixed(x) + _crossed(groups, sizes, 1)
    numpyro.sample("obs", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal(2))), obs=y)


def sids(x, expected, adjacency, y=None):
    sd, rho = numpyro.sample("sd", dist.HalfNormal(1)), numpyro.sample("rho", dist.Uniform(0, 1))
    a = numpyro.sample("a", dist.CAR(0.0, rho, sd**-2, adjacency))
    rate = expected * jnp.exp(_fixed(x) + a + effect("b", len(x)))
    numpyro.sample("obs", dist.Poisson(rate), obs=y)


def trend(y):
    priors = {"level": 0.5, "slope": 0.05, "season": 0.5, "noise": 0.5}
    sd = {name: numpyro.sample(f"sd_{name}", dist.HalfNormal(s)) for name, s in priors.items()}

    def step(state, value):
        level, slope, seasons = state
        level = numpyro.sample("level", dist.Normal(level + slope, sd["level"]))
        slope = numpyro.sample("slope", dist.Normal(slope, sd["slope"]))
        season = numpyro.sample("season", dist.Normal(-seasons.sum(), sd["season"]))
        numpyro.sample("obs", dist.Normal(level + season, sd["noise"]), obs=value)
        return (level, slope, jnp.append(seasons[1:], season)), None

    start = (
        numpyro.sample("first_level", dist.Normal(340, 10)),
        numpyro.sample("first_slope", dist.Normal(0, 0.5)),
        numpyro.sample("first_seasons", dist.Normal(0, 5).expand([11])),
    )
    scan(step, start, y)


def _design(columns):
    x = pd.get_dummies(columns, drop_first=True).to_numpy(float)
    return np.column_stack([np.ones(len(x)), x])


def _factors(table, names):
    groups = {name: pd.factorize(table[name])[0] for name in names}
    return {"groups": groups, "sizes": {name: int(g.max()) + 1 for name, g in groups.items()}}


def load(name):
    if name == "trend":
        from statsmodels.datasets import co2

        return trend, {"y": co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()[-240:]}
    table = mixed_table(name)
    if name == "sleepstudy":
        subject = pd.factorize(table["Subject"])[0]
        return sleepstudy, {
            "x": _design(table[["Days"]]),
            "subject": subject,
            "y": table["Reaction"],
        }
    if name == "verbagg":
        x = _design(table[["Anger", "Gender", "btype", "situ"]])
        return verbagg, {"x": x, **_factors(table, ["id", "item"]), "y": table["r2"] == "Y"}
    if name == "insteval":
        x = _design(table[["service"]])
        return insteval, {"x": x, **_factors(table, ["s", "d", "dept"]), "y": table["y"] * 1.0}
    adjacency = np.zeros((100, 100))
    adjacency[tuple(mixed_table("sids_neighbours").to_numpy().T)] = 1
    return sids, {
        "x": _design((table["NWBIR74"] / table["BIR74"]).to_frame()),
        "expected": table["BIR74"] / 500,
        "adjacency": np.maximum(adjacency, adjacency.T),
        "y": table["SID74"],
    }
