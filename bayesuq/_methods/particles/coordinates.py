"""The centring of a rewritten model, learnt from draws that are at hand."""

from dataclasses import replace

import numpy as np

from bayesuq._analysis.starts import located
from bayesuq._methods.label_symmetry import label_symmetry
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Coordinates
from bayesuq._rewriting.centring import Learnt, recentre

_DRAWS_TO_CENTRE = 400


def centred_on(
    moved: BoundModel, draws: np.ndarray, random: np.random.Generator
) -> tuple[BoundModel, np.ndarray]:
    """The model centred to suit `draws` in its own coordinates, and those draws in the new.

    A mixture's draws may have been relabelled, so they are spread over every labelling again.
    """
    written = replace(moved, coordinates=Coordinates(moved.structure.layout))
    if symmetry := label_symmetry(written, draws):
        draws = symmetry.scrambled(draws, random)
    positions = located(moved, draws)
    if not moved.data.state(Learnt) or len(draws) < _DRAWS_TO_CENTRE // 10:
        return moved, positions
    some = positions[random.permutation(len(positions))[:_DRAWS_TO_CENTRE]]
    gradients = np.array([moved.value_and_grad(position)[1] for position in some])
    if not np.isfinite(gradients).all():
        return moved, positions
    moved = recentre(moved, some[None], gradients[None])[0]
    return moved, located(moved, draws)
