"""A backtest of an AR(2) from 100 origins, six steps ahead, against NumPyro written three ways.

Every contestant runs four chains of NUTS for 500 + 1,000 steps at each origin, finds R-hat and ESS,
and scores its forecasts. A plain loop compiles again at each origin, so it is timed on every tenth
and scaled: with chains in turn, as on one device, and with a CPU device for each. The last
contestant masks the later rows, and compiles `MCMC.run` once.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy import signal, special, stats

import bayesuq as bq
from benchmarks import samplers
from benchmarks.harness import measure, timed

ORIGINS, HORIZON, WARMUP, LEVEL = range(100, 200), 6, 500, 0.9
SHARED = ORIGINS[::10]
SERIES = 3 + signal.lfilter([1], [1, -0.9, 0.3], np.random.default_rng(0).normal(size=205))
SCORES = ["nll", "crps", "region_size"]


def model(y, known=None):
    intercept = numpyro.sample("intercept", dist.Normal(0, 5))
    lags = numpyro.sample("lags", dist.Normal(0, 1).expand([2]))
    noise = numpyro.sample("noise", dist.HalfNormal(2))
    normal = dist.Normal(intercept + lags[0] * y[1:-1] + lags[1] * y[:-2], noise)
    if known is not None:
        normal = normal.mask(jnp.arange(2, len(y)) < known)
    numpyro.sample("obs", normal, obs=y[2:])


def ours() -> dict:
    samplers.prepare("bayesuq")
    method = bq.NUTS(num_warmup=WARMUP, num_draws=samplers.DRAWS, num_chains=samplers.CHAINS)
    with timed() as times:
        result = bq.backtest(
            model, {"y": SERIES}, method, start=ORIGINS[0], horizon=HORIZON, progress=False
        )
    assert list(result.forecasts.index.unique("origin")) == list(ORIGINS)
    return {"timed_origins": len(ORIGINS), **times, **mean_scores(result.forecasts)}


def loop(chain_method: str) -> dict:
    def sample(origin):
        mcmc = MCMC(
            NUTS(model),
            num_warmup=WARMUP,
            num_samples=samplers.DRAWS,
            num_chains=samplers.CHAINS,
            chain_method=chain_method,
            progress_bar=False,
        )
        mcmc.run(jax.random.key(origin), SERIES[:origin])
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    samplers.prepare("numpyro")
    return by_hand(sample, SHARED)


def jitted() -> dict:
    @jax.jit
    def chain(key, known):
        kernel = NUTS(model, dense_mass=True)
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=samplers.DRAWS, progress_bar=False)
        mcmc.run(key, SERIES, known)
        return mcmc.get_samples()

    def sample(origin):
        keys = jax.random.split(jax.random.key(origin), samplers.CHAINS)
        return jax.tree.map(lambda *each: np.stack(each), *(chain(key, origin) for key in keys))

    samplers.prepare("numpyro")
    return by_hand(sample, ORIGINS)


def by_hand(sample: Callable[[int], dict], origins: range) -> dict:
    scores, spent = {}, []
    for origin in origins:
        with timed() as times:
            draws = sample(origin)
            samplers.smallest_ess(draws, diagnose=True)
            scores[origin] = scored(draws, origin)
        spent.append(times)
    # The first origin pays for what is compiled only once, so only the others are scaled.
    times = pd.DataFrame(spent)
    total = times.iloc[0] + (len(ORIGINS) - 1) * times.iloc[1:].mean()
    return {"timed_origins": len(origins), **total, **mean_scores(pd.concat(scores))}


def scored(draws: dict, origin: int) -> pd.DataFrame:
    """A path for each draw, in NumPy, scored at each horizon."""
    intercept, noise = draws["intercept"].ravel(), draws["noise"].ravel()
    lags, rng = draws["lags"].reshape(-1, 2).T, np.random.default_rng(origin)
    (before, last), rows = SERIES[origin - 2 : origin], []
    for y in SERIES[origin : origin + HORIZON]:
        mean = intercept + lags[0] * last + lags[1] * before
        before, last = last, rng.normal(mean, noise)
        nll = -special.logsumexp(stats.norm.logpdf(y, mean, noise), b=1 / len(mean))
        ranks = (np.arange(len(last)) + 0.5) / len(last)
        crps = np.mean(abs(last - y) - (2 * ranks - 1) * np.sort(last))
        rows.append([nll, crps, np.ptp(np.quantile(last, [0.5 - LEVEL / 2, 0.5 + LEVEL / 2]))])
    return pd.DataFrame(rows, columns=SCORES)


def mean_scores(forecasts: pd.DataFrame) -> dict:
    """On the origins that every contestant ran."""
    return forecasts.loc[list(SHARED), SCORES].mean().to_dict()


def run() -> Iterator[dict]:
    yield {"contestant": "bayesuq", **measure(ours)}
    for name in ("sequential", "parallel"):
        yield {"contestant": f"numpyro_{name}", **measure(loop, name, cap=600)}
    yield {"contestant": "numpyro_jitted", **measure(jitted)}


def summarise(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    table = table.set_index("contestant")
    # Monte Carlo error is well under 1% of each mean.
    agrees = (abs(table[SCORES] / table.loc["bayesuq", SCORES] - 1) < 0.01).all(axis=1)
    ratio = table["cpu_seconds"].where(agrees) / table.loc["bayesuq", "cpu_seconds"]
    shown = table[["timed_origins", "cpu_seconds", *SCORES]]
    yield shown.assign(agrees=agrees, **{"times bayesuq's": ratio})
