"""Where a network's training starts, and how far a step may move each weight."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.starts import prior_positions
from bayesuq._methods.optimising.scales import Scales, site_mask, survey
from bayesuq._model.bound import BoundModel, carried_mask
from bayesuq._model.sites import bijection_to
from bayesuq._model.unsampled import KEY_TAG, STATE_TAG
from bayesuq._seeds import generator, split_key

_RATE = 0.08
_SCALE_RATE = 0.02
_MAX_MODULE_RATE = 0.01
_WIDE_QUANTILE = 0.96


def _initial_position(bound: BoundModel, data: Any) -> Any:
    sites, parts = bound.sites(jnp.zeros(bound.size), data), []
    for name, block in bound.layout.items():
        site, part = sites[name], jnp.full(block.shape, jnp.nan)
        if site.initial is not None and jnp.shape(site.initial) == jnp.shape(site.value):
            part = bijection_to(site.distribution.support).inv(jnp.asarray(site.initial, float))
        parts.append(part.ravel())
    return jnp.concatenate(parts)


def given_weights(bound: BoundModel) -> np.ndarray:
    """(size,) what modules and `numpyro.param` hold; NaN for the sites that are neither's."""
    return bound.compile(_initial_position, bound.data, quick=True).numpy(bound.data).astype(float)


@dataclass(frozen=True, eq=False)
class InitialWeights:
    """Arrays are (size,).

    Attributes:
        given: A module's own weights, and NaN elsewhere.
        centre: Of the draws that start the other coordinates.
        spread: Their standard deviation, and `prior_spread` that of the prior.
        units: Adam's largest step in each coordinate.
        shuffled: The spans of `given` that were drawn at random, so may start in any order.
    """

    given: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    prior_spread: np.ndarray
    units: np.ndarray
    shuffled: tuple[slice, ...] = ()

    def draw(self, key: np.ndarray, *, shrunken: bool = True) -> np.ndarray:
        """A start, with the scales at their prior medians. Unless `shrunken`, a prior draw."""
        random = generator(key)
        spread = self.spread if shrunken else self.prior_spread
        start, given = self.centre + spread * random.standard_normal(len(spread)), self.given.copy()
        for span in self.shuffled:
            random.shuffle(given[span])
        return np.where(np.isnan(given) | (not shrunken and self.prior_spread > 0), start, given)


def initial_weights(bound: BoundModel, scales: Scales, key: np.ndarray) -> InitialWeights:
    """A module's weights start as it initialised or trained them, and others from the prior."""
    prior_key, start_key = split_key(key, 2)
    given, centre = given_weights(bound), np.zeros(bound.size)
    if scales.all.any():
        medians = np.median(prior_positions(bound, prior_key, 63), axis=0)
        # The median of a very vague prior is no place to start.
        centre = np.where(scales.all & (np.abs(medians) < 5), medians, 0.0)
    found = survey(bound, np.where(np.isnan(given), centre, given))
    centre = np.where(scales.all, centre, found.prior_locations)
    is_fixed = scales.all | carried_mask(bound, "")
    spread = prior_spread = np.where(is_fixed, 0.0, np.nan_to_num(found.prior_scales, nan=1.0))
    shuffled = () if bound.treatment.is_trained else tuple(_matrices(bound, given))
    for span in shuffled:
        given[span] *= min(1, prior_spread[span].mean() / given[span].std()) or 1
    units = rates_at(bound, given)
    weights = InitialWeights(given, centre, spread, prior_spread, units, shuffled)
    if spread[np.isnan(given)].any():
        # Most priors are far too wide to start from: shrink until the outputs are moderate.
        calm = survey(bound, np.where(np.isnan(given), centre, given)).log_likelihood
        for _ in range(30):
            spread = spread / 2
            weights = InitialWeights(given, centre, spread, prior_spread, units, shuffled)
            wild = survey(bound, weights.draw(start_key)).log_likelihood
            if calm - wild <= found.num_observations / 2 + abs(calm) / 4:
                break
    units = np.where(scales.all, _SCALE_RATE, np.where(np.isnan(given), _RATE * spread, units))
    return InitialWeights(given, centre, spread, prior_spread, units, shuffled)


def with_wide_scales(
    bound: BoundModel, weights: InitialWeights, scales: Scales, names: list[str], key: np.ndarray
) -> InitialWeights:
    """The same network, as larger scales `names` times smaller weights, which the prior pulls less.

    A mode lies far nearer to zero than the posterior's draws, so scales that suit those starve it.
    """
    draws = prior_positions(bound, key, int(np.clip(4e6 / bound.size, 63, 1023)))
    centre, factor = weights.centre.copy(), np.ones(bound.size)
    for name in names:
        at = site_mask(bound, [name])
        rise = np.clip(np.quantile(draws[:, at], _WIDE_QUANTILE) - centre[at], 0, 3)
        centre[at] += rise
        factor *= np.exp(-rise * scales.multiplied[name])
    shrunk = {name: getattr(weights, name) * factor for name in ("given", "spread", "units")}
    return replace(weights, centre=centre * factor, **shrunk)


def _matrices(bound: BoundModel, weights: np.ndarray) -> list[slice]:
    """The spans of the arrays of weights that vary, unlike biases and gains at their start."""
    is_state = carried_mask(bound, STATE_TAG)
    spans = (slice(b.start, b.stop) for b in bound.layout.values() if len(b.shape) > 1)
    return [span for span in spans if weights[span].std() > 0 and not is_state[span].any()]


def rates_at(bound: BoundModel, weights: np.ndarray) -> np.ndarray:
    """(size,) Adam's steps, in proportion to each array of `weights`, or to a typical one."""
    spans = _matrices(bound, weights)
    rates = [min(_RATE * weights[span].std(), _MAX_MODULE_RATE) for span in spans]
    units = np.full(bound.size, np.median(rates or _MAX_MODULE_RATE))
    for span, rate in zip(spans, rates, strict=True):
        units[span] = rate
    return np.where(carried_mask(bound, STATE_TAG, KEY_TAG), 0, units)
