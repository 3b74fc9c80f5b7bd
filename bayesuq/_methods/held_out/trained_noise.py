"""Give draws that come from a trained regression network the noise of rows it has not seen."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._methods.base import Approximation
from bayesuq._methods.held_out.adjustments import HeldOutLoss
from bayesuq._methods.held_out.folds import FEWEST_ROWS, can_hold_out, can_overfit, training_batch
from bayesuq._methods.held_out.noise import NUM_ROWS, Noise, by_value, noise_coordinates
from bayesuq._methods.held_out.replicas import copied, replica_folds
from bayesuq._methods.optimising.initial_weights import given_weights
from bayesuq._methods.optimising.scales import find_scales
from bayesuq._model.bound import BoundModel, as_written

_MOST_DRAWS = 32
# However far the draws disagree, this share of the held-out variance stays noise.
_LEAST_NOISE = 0.1
_REMEDY = (
    "Use bq.Laplace(validation=rows), or give bq.Network a known noise, as "
    "likelihood=lambda f: dist.Normal(f[:, 0], sd)."
)


def _locations(bound: BoundModel, position: Any, batch: Any) -> Any:
    return by_value(bound, position, batch, lambda family: jnp.asarray(family.loc))


def _variance_between(bound: BoundModel, draws: np.ndarray) -> np.ndarray:
    """(outputs,) the variance of the rows' locations over `draws` (count, size)."""
    batch, draws = training_batch(bound, NUM_ROWS), draws[:_MOST_DRAWS].astype(bound.dtype)
    program = bound.compile(_locations, draws[0], batch, quick=True)
    return np.var([program.numpy(draw, batch) for draw in draws], axis=0).mean(axis=0)


def with_held_out_noise(bound: BoundModel, key: np.ndarray, answer: Approximation) -> Approximation:
    """Unchanged, unless the network was trained elsewhere and its noise is learnt."""
    if not bound.treatment.is_trained or not bound.structure.row_sites:
        return answer
    draws = answer.positions[0]
    if not (noise := noise_coordinates(bound, draws[0])).any():
        return answer
    plain = bound.derived(as_written)
    if not can_hold_out(plain):
        if not can_overfit(plain):
            return answer
        raise UnsupportedModelError(
            "The noise of a trained network is set on held-out rows, which takes at least "
            f"{FEWEST_ROWS} independent ones. {_REMEDY}"
        )
    position = copied(bound, draws[0], plain, np.nan_to_num(given_weights(plain)))
    folds = replica_folds(plain, position, find_scales(plain, key).all, key, _REMEDY)
    change = HeldOutLoss(folds, True).without_spread()[0]
    whole = np.exp(2 * change.levels)
    levels = np.log(np.maximum(whole - _variance_between(bound, draws), _LEAST_NOISE * whole)) / 2
    moved = [Noise(bound, draw).moved(noise, levels, change.variation) for draw in draws]
    note = f"Rows held out from {len(folds)} retrained networks set the noise."
    return replace(
        answer, positions=np.array(moved, answer.positions.dtype)[None], notes=(*answer.notes, note)
    )
