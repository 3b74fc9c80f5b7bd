"""Tell a network's scales from its weights, by what they do rather than by their names.

Optimised along with the weights, a scale of the prior or of the noise shrinks to zero, and one
that multiplies standard normal weights grows until the prior means nothing.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Normal, constraints

from bayesuq._analysis.few_rows import rows_at_once
from bayesuq._analysis.minibatches import minibatch, require_minibatches
from bayesuq._errors import UnsupportedModelError
from bayesuq._families.wrappers import core
from bayesuq._methods.optimising.perturbations import location_scale
from bayesuq._model.bound import BoundModel, carried_mask
from bayesuq._model.unsampled import KEY_TAG, STATE_TAG
from bayesuq._seeds import generator

_SURVEY_ROWS = 256


class Survey(NamedTuple):
    """What a model does at one position. Arrays are (size,) unless they are scalars.

    Attributes:
        log_likelihood: Of the rows, estimated from a few hundred.
        num_observations: The sum of the rows' weights, times the values in each.
        log_priors: By latent site, with the Jacobian.
        prior_locations: Of location-scale priors; zero for others.
        prior_scales: Of location-scale priors; NaN for others.
        slope: Of the log likelihood.
        mean_slope: Of a sum over the rows' locations; nowhere zero if they have none.
        noise_slope: Of the mean log scale of the rows.
        prior_slope: Of the log prior scales, summed with the weights given.
        positive: The names of the latent sites with a lower bound, as keys.
        normal: Likewise those with a normal prior.
    """

    log_likelihood: Any
    num_observations: Any
    log_priors: dict[str, Any]
    prior_locations: Any
    prior_scales: Any
    slope: Any
    mean_slope: Any
    noise_slope: Any
    prior_slope: Any
    positive: dict[str, tuple[()]]
    normal: dict[str, tuple[()]]


def has_minibatches(bound: BoundModel) -> bool:
    """Whether the model can be evaluated on some of its rows."""
    try:
        require_minibatches(bound, "A survey")
    except UnsupportedModelError:
        return False
    return True


def _survey(bound: BoundModel, position: Any, weights: Any, indices: Any, data: Any) -> Survey:
    data = data if indices is None else minibatch(bound, data, indices)

    def read(point: jax.Array) -> tuple[jax.Array, Any]:
        sites = bound.sites(point, data)
        locations, scales = jnp.zeros_like(point), jnp.ones_like(point)
        known = np.zeros(bound.size, bool)
        for name, block in bound.layout.items():
            family = location_scale(sites[name])
            if family and family.support is constraints.real:
                span = slice(block.start, block.stop)
                locations = locations.at[span].set(
                    jnp.broadcast_to(family.loc, block.shape).ravel()
                )
                scales = scales.at[span].set(jnp.broadcast_to(family.scale, block.shape).ravel())
                known[span] = True
        likelihood = count = means = noise = jnp.zeros((), point.dtype)
        for site in (sites[name] for name in bound.structure.row_sites):
            shares = jnp.broadcast_to(site.weight, site.log_prob.shape)
            likelihood, count = likelihood + site.log_prob.sum(), count + shares.sum()
            if family := location_scale(site):
                means += jnp.sum(family.loc**2)
                noise += jnp.sum(shares * jnp.log(family.scale))
            else:
                means += point.sum()
        totals = jnp.stack([likelihood, means, noise / count, weights @ jnp.log(scales)])
        priors = {n: sites[n].log_prob.sum() + sites[n].log_jacobian for n in bound.layout}
        positive = {
            name: ()
            for name in bound.layout
            if isinstance(sites[name].distribution.support, constraints.greater_than)
        }
        normal = {
            name: () for name in bound.layout if type(core(sites[name].distribution)) is Normal
        }
        scales = jnp.where(known, scales, jnp.nan)
        return totals, ((likelihood, count, priors, locations, scales), positive, normal)

    slopes, (values, positive, normal) = jax.jacrev(read, has_aux=True)(position)
    return Survey._make([*values, *slopes, positive, normal])


def survey(bound: BoundModel, position: np.ndarray, weights: np.ndarray | None = None) -> Survey:
    """Read a model at a position. `weights` (size,) are those of `Survey.prior_slope`."""
    indices = None
    count, at_once = bound.num_rows or 0, rows_at_once(bound)
    if count > min(4 * _SURVEY_ROWS, at_once) and has_minibatches(bound):
        indices = np.linspace(0, count - 1, min(_SURVEY_ROWS, at_once)).astype(int)
    weights = np.ones(bound.size) if weights is None else weights
    inputs = (position.astype(bound.dtype), weights.astype(bound.dtype), indices, bound.data)
    return bound.compile(_survey, *inputs, quick=True).numpy(*inputs)


@dataclass(frozen=True, eq=False)
class Scales:
    """Which coordinates are scales, as masks of shape (size,).

    Attributes:
        of_priors: Set the scale of other sites' priors, or multiply those sites.
        of_noise: Shape the likelihood without moving its location.
        multiplied: For each multiplying site, the power (size,) with which each weight is
            multiplied by the exponential of its coordinates.
        unscaled: The sites of weights with a zero-mean normal prior whose scale is not learnt.
    """

    of_priors: np.ndarray
    of_noise: np.ndarray
    multiplied: dict[str, np.ndarray]
    unscaled: tuple[str, ...]

    @property
    def all(self) -> np.ndarray:
        """Every scale."""
        return self.of_priors | self.of_noise


def site_mask(bound: BoundModel, names: Any) -> np.ndarray:
    """(size,) true on the coordinates of the sites named."""
    mask = np.zeros(bound.size, bool)
    for name in names:
        mask[bound.layout[name].start : bound.layout[name].stop] = True
    return mask


def site_names(bound: BoundModel, mask: np.ndarray) -> list[str]:
    """The sites with a coordinate in `mask`."""
    return [name for name, block in bound.layout.items() if mask[block.start : block.stop].any()]


def _powers(target: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
    """The sparsest combination of columns that gives the target, by matching pursuit."""
    chosen: list[int] = []
    residual, lengths = target, np.linalg.norm(columns, axis=0) + 1e-300
    for _ in range(columns.shape[1]):
        chosen.append(int(np.abs(residual @ columns / lengths).argmax()))
        fitted = np.linalg.lstsq(columns[:, chosen], target)[0]
        residual = target - columns[:, chosen] @ fitted
        if np.linalg.norm(residual) < 1e-3 * np.linalg.norm(target):
            return np.bincount(chosen, fitted, columns.shape[1]).round(2)
    return None


def find_scales(bound: BoundModel, key: np.ndarray) -> Scales:
    """Classify the sites from the slopes at a few random positions."""
    random = generator(key)
    positions = random.uniform(-0.3, 0.3, (min(len(bound.layout), 40) + 6, bound.size))
    positions[:, carried_mask(bound, STATE_TAG)] = 1  # Some are variances.
    first, sites = survey(bound, positions[0]), bound.structure.sites
    may_scale = first.positive or any(
        sites[name].parents or block.stop - block.start == 1 for name, block in bound.layout.items()
    )
    surveys = [first, *(survey(bound, position) for position in positions[1:] if may_scale)]
    positions = positions[: len(surveys)]
    spans = {name: slice(block.start, block.stop) for name, block in bound.layout.items()}
    slopes = np.nan_to_num([found.slope for found in surveys])
    slopes /= np.linalg.norm(slopes, axis=1, keepdims=True) + 1e-300
    centred, noise, multiplied = [], [], {}
    weights = [name for name in spans if name not in first.positive]
    # If a site multiplies some weights, raising its logarithm does what stretching them does.
    stretches = np.array([(slopes * positions)[:, spans[name]].sum(axis=1) for name in weights]).T
    for name, span in spans.items():
        if carried_mask(bound, STATE_TAG, KEY_TAG)[span].any():
            continue
        if np.nan_to_num(first.prior_slope[span]).any():
            centred.append(name)
        elif (name in first.positive or span.stop - span.start == 1) and slopes[:, span].any():
            if not any(found.mean_slope[span].any() for found in surveys):
                noise.append(name)
            elif weights:
                others = stretches * [other != name for other in weights]
                if (powers := _powers(slopes[:, span].sum(axis=1), others)) is not None:
                    multiplied[name] = sum(
                        (
                            power * site_mask(bound, [other])
                            for other, power in zip(weights, powers, strict=True)
                        ),
                        np.zeros(bound.size),
                    )
    of_priors, of_noise = site_mask(bound, [*centred, *multiplied]), site_mask(bound, noise)
    taken = (
        of_priors | of_noise | (first.prior_locations != 0) | np.any([*multiplied.values()], axis=0)
    )
    unscaled = [
        name
        for name in spans
        if name in first.normal
        and not bound.structure.sites[name].parents
        and not taken[spans[name]].any()
    ]
    return Scales(of_priors, of_noise, multiplied, tuple(unscaled))
