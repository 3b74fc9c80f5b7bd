"""From a fit of a model whose discrete latents were summed out to a fit of the model itself."""

from dataclasses import replace

import numpy as np

from bayesuq._errors import UnsupportedModelError
from bayesuq._model.bound import BoundModel
from bayesuq._model.discrete import with_discrete
from bayesuq._model.gaps import gap_notes
from bayesuq._posterior.draws import site_draws
from bayesuq._posterior.record import FitState


def with_discrete_draws(state: FitState, bound: BoundModel, key: np.ndarray) -> FitState:
    """`state` is a fit of `summed_out(bound)`. Its checks stand, since the new draws are exact."""
    names = " and ".join(map(repr, bound.structure.discrete))
    if state.draws.anchors is not None:
        raise UnsupportedModelError(
            f"Predictions cannot be linearised in a model with the discrete {names}. Pass "
            "linearize=False, or use a sampler."
        )
    positions = with_discrete(bound, state.draws.positions, key)
    # An approximation's density is that of the continuous sites alone.
    draws = replace(state.draws, positions=positions, log_q=None)
    note = f"The discrete {names} was summed out, and drawn exactly given each draw of the rest."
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
