"""Five hierarchical models as people first write them, centred, with their data.

model, data = load("radon")
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import LocScaleReparam, Reparam

from benchmarks.datasets import posteriordb_data

ELECTION_FACTORS = ("age", "edu", "age_edu", "state", "region")


def effect(name, size, mean=0.0, scale=1.0):
    sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(scale))
    with numpyro.plate(f"{name}_groups", size):
        return numpyro.sample(name, dist.Normal(mean, sd))


def schools(sigma, y=None):
    a = effect("a", len(sigma), numpyro.sample("mu", dist.Normal(0, 5)), 10)
    numpyro.sample("obs", dist.Normal(a, sigma), obs=y)


def radon(county, x, J, y=None):
    a = effect("a", J, numpyro.sample("mu_a", dist.Normal(0, 10)))
    b = effect("b", J, numpyro.sample("mu_b", dist.Normal(0, 10)))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    numpyro.sample("obs", dist.Normal(a[county] + b[county] * x, noise), obs=y)


def election(x, groups, sizes, y=None):
    logit = x @ numpyro.sample("beta", dist.Normal(0, 5).expand([5]))
    for column, name in enumerate(ELECTION_FACTORS):
        logit += effect(name, sizes[column])[groups[:, column]]
    numpyro.sample("obs", dist.Bernoulli(logits=logit), obs=y)


def irt(item, person, num_items, num_people, y=None):
    a = effect("a", num_items)
    b = effect("b", num_items, numpyro.sample("mu", dist.Normal(0, 5)), 2)
    c = effect("c", num_people, scale=2)
    numpyro.sample("obs", dist.Bernoulli(logits=jnp.exp(a[item]) * (c[person] - b[item])), obs=y)


def volatility(T, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    sd = numpyro.sample("sd", dist.HalfNormal(0.2))
    a = numpyro.sample("a", dist.GaussianRandomWalk(sd, T))
    nu = numpyro.sample("nu", dist.Gamma(2, 0.1))
    numpyro.sample("obs", dist.StudentT(nu, 0, jnp.exp(mu + a)), obs=y)


def _schools_data():
    raw = posteriordb_data("eight_schools")
    return {"sigma": raw["sigma"] * 1.0, "y": raw["y"] * 1.0}


def _radon_data():
    raw = posteriordb_data("radon_all")
    x = (raw["floor_measure"] > 0) * 1.0
    return {"county": raw["county_idx"] - 1, "x": x, "J": raw["J"], "y": raw["log_radon"]}


def _election_data():
    raw = posteriordb_data("election88")
    black, female = raw["black"], raw["female"]
    names = [*ELECTION_FACTORS[:-1], "region_full"]
    return {
        "x": np.column_stack([1.0 + 0 * black, black, female, raw["v_prev_full"], black * female]),
        "groups": np.column_stack([raw[name] - 1 for name in names]),
        "sizes": tuple(raw[f"n_{name}"] for name in names),
        "y": raw["y"],
    }


def _irt_data():
    raw = posteriordb_data("irt_2pl")
    item, person = np.indices(raw["y"].shape).reshape(2, -1)
    sizes = {"num_items": raw["I"], "num_people": raw["J"]}
    return {"item": item, "person": person, **sizes, "y": raw["y"].ravel()}


def _volatility_data():
    rng = np.random.default_rng(0)
    log_scale = -1 + np.cumsum(0.05 * rng.normal(size=1000))
    return {"T": 1000, "y": np.exp(log_scale) * rng.standard_t(8, 1000)}


HIERARCHIES = {
    "schools": (schools, _schools_data),
    "radon": (radon, _radon_data),
    "election": (election, _election_data),
    "irt": (irt, _irt_data),
    "volatility": (volatility, _volatility_data),
}


def load(name):
    model, read = HIERARCHIES[name]
    return model, read()


class _Steps(Reparam):
    def __call__(self, name, fn, obs):
        steps = numpyro.sample(f"{name}_decentered", dist.Normal().expand(fn.event_shape))
        return None, fn.scale * jnp.cumsum(steps)


def non_centring(site):
    """What an expert would pass to `numpyro.handlers.reparam` for these models."""
    if site["name"] not in ("a", "b", "c", *ELECTION_FACTORS):
        return None
    return _Steps() if isinstance(site["fn"], dist.GaussianRandomWalk) else LocScaleReparam(0)


def many_groups(num_groups, rows_per_group=100):
    """Simulated data for `radon`."""
    rng = np.random.default_rng(0)
    county = rng.integers(num_groups, size=num_groups * rows_per_group)
    a, b = 1 + 0.5 * rng.normal(size=num_groups), -0.5 + 0.2 * rng.normal(size=num_groups)
    x = rng.normal(size=len(county))
    y = a[county] + b[county] * x + 0.8 * rng.normal(size=len(county))
    return {"county": county, "x": x, "J": num_groups, "y": y}
