"""NUTS by bayesuq and by its peers. Each gives {site: (chains, draws, ...)}, in float64."""

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

import bayesuq as bq

CHAINS, DRAWS = 4, 1000


def prepare(contestant: str):
    """Import what a contestant needs, set JAX up for it, and return its `sample` function."""
    import arviz_stats.base  # noqa: F401

    if contestant == "bayesuq":
        bq.fit  # noqa: B018 (the package imports its parts on first use)
    else:
        numpyro.enable_x64()
    if contestant == "numpyro_tuned":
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


def run_numpyro(mcmc: MCMC, data: dict, seed: int) -> dict[str, np.ndarray]:
    mcmc.run(jax.random.key(seed), **data)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def default_mcmc(model, draws: int = DRAWS) -> MCMC:
    return MCMC(NUTS(model), num_warmup=1000, num_samples=draws, num_chains=CHAINS)


def tuned_mcmc(model, **options) -> MCMC:
    return MCMC(
        NUTS(model, dense_mass=True),
        num_warmup=1000,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="parallel",
        progress_bar=False,
        **options,
    )


def run_nutpie(model, data, seed, chains=CHAINS):
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    info = initialize_model(jax.random.key(seed), model, model_kwargs=data)
    start, unravel = ravel_pytree(info.param_info.z)
    density = jax.jit(jax.value_and_grad(lambda flat: -info.potential_fn(unravel(flat))))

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
        compiled, draws=DRAWS, chains=chains, seed=seed, adaptation="low_rank", progress_bar=False
    )
    constrain = jax.jit(jax.vmap(jax.vmap(lambda flat: info.postprocess_fn(unravel(flat)))))
    return jax.device_get(constrain(trace.posterior["flat"].values))


CONTESTANTS = {
    "bayesuq": _bayesuq,
    "numpyro": lambda model, data, seed: run_numpyro(default_mcmc(model), data, seed),
    "numpyro_tuned": lambda model, data, seed: run_numpyro(tuned_mcmc(model), data, seed),
    "nutpie": run_nutpie,
}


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
