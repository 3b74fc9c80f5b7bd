"""NUTS by bayesuq and by its peers. Each gives {site: (chains, draws, ...)}, in float64."""

from collections.abc import Iterator
from functools import cache

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

import bayesuq as bq
from benchmarks.harness import timed

CHAINS, DRAWS = 4, 1000
# No one setting serves a peer on every model, so each is tried. NumPyro's regularisation, which
# is its default, swamps the small variances of unscaled data.
SETTINGS = {
    "bayesuq": [{}],
    "numpyro": [
        {"dense_mass": dense, "regularize_mass_matrix": regularize}
        for dense in (True, False)
        for regularize in (True, False)
    ],
    "nutpie": [{"adaptation": "low_rank"}, {"adaptation": "diag"}],
    "cmdstan": [{"metric": "dense_e"}, {"metric": "diag_e"}],
}
_nutpie_functions: dict = {}


def prepare(contestant: str):
    """Import what a contestant needs, set JAX up for it, and return its `sample` function."""
    import arviz_stats.base  # noqa: F401

    if contestant == "bayesuq":
        bq.fit  # noqa: B018 (the package imports its parts on first use)
    else:
        numpyro.enable_x64()
    if contestant == "numpyro":
        numpyro.set_host_device_count(CHAINS)
    if contestant == "nutpie":
        import nutpie  # noqa: F401
    return CONTESTANTS[contestant]


def _bayesuq(model, data, seed):
    posterior = bq.fit(model, data, seed=seed, progress=False)
    return {
        site: values.reshape(CHAINS, DRAWS, *values.shape[1:])
        for site, values in posterior.draws.items()
    }


@cache
def _numpyro_chains(model, constants: tuple, settings: tuple, num_warmup: int):
    def chain(key, data):
        kernel = NUTS(model, **dict(settings))
        mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=DRAWS, progress_bar=False)
        mcmc.run(key, **data, **dict(constants))
        return mcmc.get_samples()

    return jax.pmap(chain, in_axes=(0, None))


def run_numpyro(model, data, seed, chains=CHAINS, num_warmup=500, **settings):
    """`MCMC.run` compiled once, a CPU device a chain, and a short warm-up."""
    arrays = {name: value for name, value in data.items() if isinstance(value, np.ndarray)}
    constants = tuple((name, data[name]) for name in data if name not in arrays)
    run = _numpyro_chains(model, constants, tuple(settings.items()), num_warmup)
    return jax.device_get(run(jax.random.split(jax.random.key(seed), chains), arrays))


def run_nutpie(model, data, seed, chains=CHAINS, adaptation="low_rank"):
    """nutpie on NumPyro's density, which is compiled once for a model."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    if model not in _nutpie_functions:
        info = initialize_model(jax.random.key(seed), model, model_kwargs=data)
        start, unravel = ravel_pytree(info.param_info.z)
        _nutpie_functions[model] = (
            start,
            jax.jit(jax.value_and_grad(lambda flat: -info.potential_fn(unravel(flat)))),
            jax.jit(jax.vmap(jax.vmap(lambda flat: info.postprocess_fn(unravel(flat))))),
        )
    start, density, constrain = _nutpie_functions[model]

    def log_density(flat):
        value, gradient = density(flat)
        return float(value), np.asarray(gradient)

    compiled = from_pyfunc(
        len(start),
        lambda: log_density,
        lambda *seeds: lambda flat: {"flat": np.array(flat)},
        [np.dtype("float64")],
        [start.shape],
        ["flat"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(-2, 2, len(start)),
    )
    trace = nutpie.sample(
        compiled, draws=DRAWS, chains=chains, seed=seed, adaptation=adaptation, progress_bar=False
    )
    return jax.device_get(constrain(trace.posterior["flat"].values))


CONTESTANTS = {"bayesuq": _bayesuq, "numpyro": run_numpyro, "nutpie": run_nutpie}


def first_and_compiled(contestant: str, model, data, sites=None, **settings) -> list[dict]:
    """Two seeds in one process: the first compiles, and the second need not."""
    sample, runs = prepare(contestant), []
    for seed, call in enumerate(("first", "compiled")):
        with timed() as times:
            draws = sample(model, data, seed, **settings)
            draws = {site: draws[site] for site in sites or draws}
            if contestant != "bayesuq":
                smallest_ess(draws, diagnose=True)
        runs.append({"call": call, **times, **summary(draws)})
    return runs


def summary(draws: dict[str, np.ndarray]) -> dict:
    return {"ess": smallest_ess(draws, diagnose=False), "moments": moments(draws, (0, 1))}


def judged(name: str, contestant: str, settings: dict, found: dict, truth: dict) -> Iterator[dict]:
    """A row for each run that `measure` found, with its errors."""
    listed = ", ".join(f"{key}={value}" for key, value in settings.items())
    heading = {"model": name, "contestant": contestant, "settings": listed}
    for row in found.get("runs", [found]):
        off = errors(row.pop("moments"), truth) if "moments" in row else {}
        yield {**heading, "status": found["status"], **row, **off}


def smallest_ess(draws: dict[str, np.ndarray], *, diagnose: bool) -> float:
    """The smallest bulk ESS; `diagnose` adds the R-hat and tail ESS that bayesuq computes."""
    from arviz_stats.base import array_stats

    series = np.concatenate(
        [np.moveaxis(v.reshape(*v.shape[:2], -1), 2, 0) for v in draws.values()]
    )
    if diagnose:
        array_stats.rhat(series)
        array_stats.ess(series, method="tail", prob=(0.05, 0.95))
    return float(array_stats.ess(series, method="bulk").min())


def moments(draws: dict[str, np.ndarray], axis: int | tuple[int, ...]) -> dict[str, list]:
    return {site: [v.mean(axis).tolist(), v.std(axis).tolist()] for site, v in draws.items()}


def errors(found: dict[str, list], truth: dict[str, list]) -> dict:
    """The worst error of a mean, in true sds, and the worst factor on an sd."""
    (means, sds), (true_means, true_sds) = (
        np.hstack([np.reshape(side[site], (2, -1)) for site in truth]) for side in (found, truth)
    )
    with np.errstate(divide="ignore"):
        error = np.max(np.abs(means - true_means) / true_sds)
        factor = np.exp(np.max(np.abs(np.log(sds / true_sds))))
    return {"mean_error": error, "sd_factor": factor}
