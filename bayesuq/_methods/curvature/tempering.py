"""Narrow a Gaussian round a classifier that was trained elsewhere, until it costs no accuracy.

Where classes are well apart the likelihood is nearly flat, and its curvature allows logits so
uncertain that predictions forget what the network had learnt. Narrowing the prior would also
silence the directions that no training row informs, which are those that notice strange inputs.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from bayesuq._analysis.few_rows import rows_at_once
from bayesuq._analysis.minibatches import minibatch
from bayesuq._families.linearisation import free_parameters
from bayesuq._methods.base import Approximation
from bayesuq._methods.optimising.scales import has_minibatches
from bayesuq._model.bound import BoundModel

_MAX_ROWS = 1024
_MAX_DRAWS = 16
_SCALES = np.concatenate([[0], np.geomspace(1e-3, 1, 25)])
# What the spread may add to the training rows' negative log likelihood: a share, plus some nats.
_SHARE, _NATS = 0.02, 0.001


def _log_likelihoods(bound: BoundModel, mode: Any, moves: Any, rows: Any, data: Any) -> jax.Array:
    """(moves, scales, 2, rows, ...) under the linearised network, moved both ways."""
    batch = minibatch(bound, data, rows)

    def parameters(point: jax.Array) -> Any:
        return free_parameters(bound.sites(point, batch)[bound.target].distribution)[0]

    site = bound.sites(mode, batch)[bound.target]
    (free, change), rebuild = jax.linearize(parameters, mode), free_parameters(site.distribution)[1]

    def along(move: jax.Array) -> jax.Array:
        slope = change(move)

        def at(scale: jax.Array) -> jax.Array:
            moved = rebuild(jax.tree.map(lambda base, step: base + scale * step, free, slope))
            return jnp.where(site.weight > 0, moved.log_prob(site.value), 0)

        return jax.vmap(jax.vmap(at))(jnp.outer(_SCALES, jnp.array([1, -1])))

    return jax.lax.map(along, moves)


def _harmless_scale(bound: BoundModel, mode: np.ndarray, draws: np.ndarray) -> float:
    """The largest share of the spread of (count, size) draws that predicts as `mode` does."""
    count = bound.num_rows or 0
    rows = np.linspace(0, count - 1, min(_MAX_ROWS, rows_at_once(bound))).astype(int)
    moves = (draws[:_MAX_DRAWS] - mode).astype(bound.dtype)
    inputs = (mode.astype(bound.dtype), moves, rows, bound.data)
    found = bound.compile(_log_likelihoods, *inputs).numpy(*inputs).astype(float)
    mixed = logsumexp(found, axis=(0, 2), b=0.5 / len(moves))
    losses = -mixed.reshape(len(_SCALES), -1).mean(axis=1)
    excess = losses - losses[0] * (1 + _SHARE) - _NATS
    if excess[-1] <= 0:
        return 1.0
    return float(brentq(lambda scale: np.interp(scale, _SCALES, excess), 0, 1))


def tempered(bound: BoundModel, result: Approximation) -> Approximation:
    """The draws pulled towards their anchors, if they are a linearised classifier's."""
    site = bound.structure.sites.get(bound.structure.target or "")
    is_labels = site is not None and site.family.startswith(("Categorical", "Bernoulli"))
    anchors, index = result.anchors, result.anchor_index
    if anchors is None or index is None or not (is_labels and has_minibatches(bound)):
        return result
    scale = min(
        _harmless_scale(bound, anchors[number], result.positions[index == number])
        for number in np.unique(index)
    )
    if scale == 1:
        return result
    note = (
        f"The Gaussian's standard deviations are multiplied by {scale:.2g}, since any wider would "
        "predict the training rows worse than the network does."
    )
    return replace(
        result,
        positions=scale * result.positions + (1 - scale) * anchors[index],
        notes=(*result.notes, note),
        info={**result.info, "temperature": scale**2},
    )
