"""From a fit of a model whose discrete latents were summed out to a fit of the model itself."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesuq._analysis.identity import signature
from bayesuq._errors import UnsupportedModelError
from bayesuq._model.bound import BoundModel
from bayesuq._model.gaps import gap_notes
from bayesuq._posterior.draws import site_draws
from bayesuq._posterior.record import FitState
from bayesuq._queries.query import Query
from bayesuq._rewriting.discrete import continuous_part, summed_out, summing_finding, with_discrete
from bayesuq._rewriting.masked_classes import unmasked_classes
from bayesuq._seeds import derive_key

_FEWEST_DISCRETE_DRAWS = 1000


def with_discrete_draws(state: FitState, bound: BoundModel, key: np.ndarray) -> FitState:
    """`state` is a fit of `summed_out(bound)`. Its checks stand, since the new draws are exact."""
    names = " and ".join(map(repr, bound.structure.discrete))
    if state.draws.anchors is not None:
        raise UnsupportedModelError(
            f"Predictions cannot be linearised in a model with the discrete {names}. Pass "
            "linearize=False, or use a sampler."
        )
    positions = _with_classes(bound, state.draws.positions, key)
    # An approximation's density is that of the continuous sites alone.
    draws = replace(state.draws, positions=positions, log_q=None)
    note = summing_finding(bound).note
    notes = (*gap_notes(bound.arguments, bound.structure), *state.diagnostics.notes, note)
    return replace(
        state,
        values=site_draws(bound, draws)[0],
        diagnostics=replace(state.diagnostics, notes=tuple(dict.fromkeys(notes))),
        bound=bound,
        draws=draws,
        signature=None,
        latent_sites=tuple(bound.layout),
    )


def positions_to_predict(state: FitState, bound: BoundModel, rows: Query) -> np.ndarray:
    """The draws' positions. A few are repeated, each time with other discrete values.

    Otherwise a point estimate would forecast a hidden chain from one random last state.
    """
    positions, discrete = state.draws.positions, set(bound.structure.discrete)
    repeats = _FEWEST_DISCRETE_DRAWS // len(positions)
    if not discrete or repeats < 2 or state.method == "prior":
        return positions
    if discrete <= set(rows.chunk(0, 1).latents.afresh):
        return positions
    continuous = np.repeat(continuous_part(bound, positions), repeats, axis=0)
    return _with_classes(bound, continuous, derive_key(state.seed, "discrete to predict"))


def _with_classes(bound: BoundModel, positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    """A masked latent has no density, so its values would be drawn evenly, as on padded steps.

    They follow their distribution instead, if that leaves the posterior of the rest as it is.
    """
    unmasked = bound.derived(unmasked_classes)
    if unmasked.structure.fingerprint != bound.structure.fingerprint:
        with suppress(UnsupportedModelError):
            written, other = (signature(summed_out(each), positions) for each in (bound, unmasked))
            if np.ptp(written - other) < 1e3 * np.finfo(bound.dtype).eps * np.abs(written).max():
                bound = unmasked
    return with_discrete(bound, positions, key)
