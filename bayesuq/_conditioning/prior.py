"""Draws from a model's own prior: of its parameters, and of whole data sets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesuq._analysis.starts import prior_positions
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._families.wrappers import core
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import parameters
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch
from bayesuq._runtime.programs import tracing
from bayesuq._seeds import split_key


def exact_prior_positions(bound: BoundModel, key: np.ndarray, count: int) -> np.ndarray:
    """Draws from the prior, (count, size), or a refusal if sampling site by site is not exact."""
    if reason := bound.derived(_why_no_prior):
        raise UnsupportedModelError(f"Cannot draw from the prior, since {reason}.")
    # Vague priors give draws that round to the edge of their support, which has no position.
    edge = np.log(np.finfo(bound.dtype).max) - 10
    return np.nan_to_num(prior_positions(bound, key, count), nan=np.nan, posinf=edge, neginf=-edge)


def _why_no_prior(bound: BoundModel) -> str | None:
    structure = bound.structure
    scaled: set[str] = set()

    def find_scaled(position: Any, data: Batch) -> None:
        scaled.update(n for n, site in bound.sites(position, data).items() if _is_scaled(site))

    with tracing(bound.dtype):
        jax.eval_shape(find_scaled, np.zeros(bound.size, bound.dtype), bound.data.unweighted())
    optional = {n for n, p in parameters(bound.source.function).items() if p.default is None}
    data = optional | structure.observed_arguments(structure.row_sites)
    for name, site in structure.sites.items():
        if site.role == "latent" and (site.masked or not site.can_sample):
            return f"the prior of {name!r} is improper or cannot be sampled. Give it a proper one"
        if site.role == "latent" and name in scaled:
            return f"the prior of {name!r} is scaled, so it is no distribution. Remove the scale"
        # A factor that reads the target is a likelihood; any other may be part of the prior.
        is_factor = site.family == "Unit" and not names(site.distribution_from, "argument") & data
        if (is_factor and site.parents) or (
            site.role == "observed" and names(site.value_from, "latent")
        ):
            return (
                f"site {name!r} adds a term to it that cannot be sampled. Write that term as a "
                "latent site's distribution"
            )
    return None


def _is_scaled(site: Site) -> bool:
    return not (isinstance(site.scale, float | int) and site.scale == 1)


def require_generative(bound: BoundModel) -> None:
    """Refuse a model that does not say how to draw its parameters and then its data."""
    if bound.structure.unsampleable:
        raise _refusal(
            f"the prior of {min(bound.structure.unsampleable)!r} cannot be sampled. "
            "Give it a proper prior"
        )
    observed = _observed_arguments(bound)
    if gapped := observed.keys() & set(bound.arguments.static.gaps):
        raise _refusal(f"{observed[min(gapped)]!r} holds NaN. Drop those rows, or fill them with 0")
    for name, facts in bound.structure.sites.items():
        used = names(facts.distribution_from | facts.mask_from, "argument")
        if reused := used & set(observed.values()):
            raise _refusal(
                f"site {name!r} is computed from the observed {min(reused)!r}. Pass what it needs "
                "as an argument of its own"
            )
    with tracing(bound.dtype):
        jax.eval_shape(
            lambda *inputs: _simulate(bound, *inputs),
            np.zeros(bound.size, bound.dtype),
            np.zeros(2, np.uint32),
            bound.data,
        )


def simulate(bound: BoundModel, key: np.ndarray) -> tuple[np.ndarray, BoundModel]:
    """A position (size,) from the prior, and the model with data drawn at that position."""
    prior_key, data_key = split_key(key, 2)
    position = prior_positions(bound, prior_key, 1)[0]
    inputs = (position, data_key, bound.data)
    arrays, as_drawn = bound.compile(_simulate, *inputs, quick=True).numpy(*inputs)
    if not all(np.isfinite(array).all() for array in (position, *arrays.values())):
        raise InferenceError("A draw from the prior overflowed. Use tighter priors.")
    for name, argument in _observed_arguments(bound).items():
        if not as_drawn[name]:
            raise _transformed(name, argument)
    return position, bound.with_data(arrays, None)


def _observed_arguments(bound: BoundModel) -> dict[str, str]:
    """The argument that each observed site reads."""
    found: dict[str, str] = {}
    for name, facts in bound.structure.sites.items():
        if facts.role != "observed":
            continue
        arguments = names(facts.value_from, "argument")
        if facts.scanned or not arguments or not arguments <= set(bound.arguments.arrays):
            raise _refusal(
                f"site {name!r} does not simply observe an array among the model's arguments. "
                "Pass its values as an array, and observe them in one statement"
            )
        if len(arguments) > 1 or names(facts.value_from, "latent") or arguments & {*found.values()}:
            raise _transformed(name, min(arguments))
        found[name] = min(arguments)
    if not found:
        raise DataError(
            "The model observes no data, so there is none to simulate. Pass the target too; only "
            "its shape is used."
        )
    return found


def _simulate(bound: BoundModel, position: Any, key: Any, data: Batch) -> Any:
    """New observed arguments, and whether each site then sees exactly what was drawn for it."""
    sites, observed = bound.sites(position, data), _observed_arguments(bound)
    for name, site in sites.items():
        _require_plain(name, site)
    drawn, arrays = {}, {}
    for index, (name, argument) in enumerate(observed.items()):
        try:
            drawn[name] = sites[name].outcome[0].sample(jax.random.fold_in(key, index))
        except NotImplementedError:
            raise _refusal(f"the distribution of {name!r} has no `sample`. Give it one") from None
        given = data.arguments.arrays[argument]
        if given.size != drawn[name].size:
            raise _transformed(name, argument)
        # Whole numbers as a placeholder must not round a continuous target.
        dtype = given.dtype if sites[name].distribution.is_discrete else drawn[name].dtype
        arrays[argument] = drawn[name].reshape(given.shape).astype(dtype)
    after = bound.sites(position, Batch(data.arguments.updated(arrays)))
    return arrays, {name: jnp.all(after[name].value == drawn[name]) for name in observed}


def _require_plain(name: str, site: Site) -> None:
    if site.role == "deterministic" or site.mask is False:
        return
    distribution = core(site.distribution)
    if isinstance(distribution, dist.Unit):
        raise _refusal(f"the factor {name!r} cannot be sampled. Write it as a distribution")
    if _is_scaled(site):
        raise _refusal(f"site {name!r} is scaled, so it is no distribution. Remove the scale")
    if "Censored" in type(distribution).__name__:
        raise _refusal(f"which values of {name!r} are censored depends on the data. Drop that")


def _transformed(name: str, argument: str) -> UnsupportedModelError:
    return _refusal(
        f"site {name!r} observes a function of {argument!r}, which cannot be undone. Transform "
        "the data outside the model, and observe the argument as it is"
    )


def _refusal(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"Cannot simulate data from the model, since {reason}.")
