"""Checks on weights that were trained elsewhere: do they fit these rows, and are they at rest?"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.minibatches import minibatch
from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.optimising.adam import adam_step, no_moments
from bayesuq._methods.optimising.initial_weights import rates_at
from bayesuq._methods.optimising.scales import has_minibatches
from bayesuq._model.bound import BoundModel, layer_names
from bayesuq._seeds import generator

_NUM_STEPS = 24
_BATCH_SIZE = 64
_JUDGED_ROWS = 256
_FEWEST_ROWS = 16
# In nats for each observed value.
_MAX_GAIN = 0.1
_STANDARD_ERRORS = 2.0


def _probe(
    bound: BoundModel, position: Any, units: Any, batches: Any, judged: Any, data: Any
) -> tuple[jax.Array, ...]:
    """The judged rows' log likelihoods: as they are, with each other's outcomes, and trained on."""

    def step(state: Any, inputs: Any) -> tuple[Any, None]:
        (point, moments), (rate, rows) = state, inputs
        gradient = jax.grad(bound.log_density)(point, minibatch(bound, data, rows))
        update, moments = adam_step(gradient, moments)
        return (point + rate * units * update, moments), None

    rates = jnp.sin(jnp.pi * (jnp.arange(len(batches)) + 0.5) / len(batches))
    start = position, no_moments(bound.size, bound.dtype)
    (trained, _), _ = jax.lax.scan(step, start, (rates, batches))
    batch, structure = minibatch(bound, data, judged), bound.structure
    outcomes = structure.observed_arguments(structure.row_sites) & set(batch.arguments.arrays)
    swapped = {name: jnp.roll(batch.arguments.arrays[name], 1, axis=0) for name in outcomes}
    mismatched = replace(batch, arguments=batch.arguments.updated(swapped))
    pairs = (position, batch), (position, mismatched), (trained, batch)
    return tuple(bound.row_log_likelihood(*pair) for pair in pairs)


def _surely(differences: np.ndarray) -> float:
    """A lower confidence limit of their mean."""
    error = differences.std() / np.sqrt(len(differences))
    return float(differences.mean() - _STANDARD_ERRORS * error)


def given_weight_checks(
    bound: BoundModel, position: np.ndarray, key: np.ndarray, frozen: np.ndarray | bool = False
) -> tuple[Check, ...]:
    """Empty if the model has too few independent rows to try them on.

    The coordinates `frozen`, a mask, were set on other rows, and so need not be at rest on these.
    """
    count = bound.num_rows or 0
    if count < _FEWEST_ROWS or not has_minibatches(bound):
        return ()
    order = generator(key).permutation(count)
    judged, others = np.split(order, [min(_JUDGED_ROWS, count // 2)])
    batches = np.resize(others, (_NUM_STEPS, min(_BATCH_SIZE, len(others))))
    rates = np.where(frozen, 0, rates_at(bound, position))
    arrays = (array.astype(bound.dtype) for array in (position, rates))
    inputs = (*arrays, batches, judged, bound.data)
    given, mismatched, trained = bound.compile(_probe, *inputs).numpy(*inputs)
    values = sum(np.prod(bound.structure.sites[n].shape[1:]) for n in bound.structure.row_sites)
    remedy = (
        "Check that the inputs are scaled, and the outcomes coded, as they were in training, and "
        "that these are the trained weights."
    )
    if layers := layer_names(bound, "normalisation", training_only=False):
        remedy += f" {layers} must have its trained statistics too, which bq.Network takes."
    with np.errstate(invalid="ignore"):
        information = _surely(np.nan_to_num(given - mismatched, posinf=1e3, neginf=-1e3)) / values
        gain = _surely(np.nan_to_num(trained - given, posinf=1e3, neginf=-1e3)) / values
    return (
        Check.at_least(
            "weights_fit_data",
            information,
            0,
            "The weights given do not fit the data: they predict a row's outcome no better than "
            f"they predict another row's. {remedy}",
        ),
        Check.at_most(
            "weights_near_mode",
            gain,
            _MAX_GAIN,
            f"The weights given are not near a mode: {_NUM_STEPS} steps of training on some rows "
            f"raise the log likelihood of others by over {gain:.2g} each. Train longer. {remedy}",
        ),
    )
