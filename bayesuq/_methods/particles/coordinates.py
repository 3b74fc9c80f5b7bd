"""The rewritten model in which particles move, and positions taken into it and out again."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesuq._analysis.starts import located
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.centring import recentre
from bayesuq._rewriting.rewritten import lift, rewrite

_DRAWS_TO_CENTRE = 400


def with_rewrites(
    bound: BoundModel,
    run: Callable[[BoundModel], tuple[BoundModel, np.ndarray, Any]],
    key: np.ndarray,
    *,
    reparameterize: bool = True,
    marginalize: bool = True,
) -> tuple[np.ndarray, Any, tuple[str, ...]]:
    """Positions in the model's own coordinates, the rest of `run`'s result, and notes.

    `run` takes a model, and returns the one that it ended in, positions there, and anything else.
    It runs again on the model as written if a rewrite loses the density at those positions.
    """
    notes: tuple[str, ...] = ()
    if rewritten := rewrite(bound, reparameterize=reparameterize, marginalize=marginalize):
        moved, positions, rest = run(rewritten.bound)
        if (lifted := lift(bound, moved, positions, key)) is not None:
            return lifted, rest, rewritten.notes
        notes = ("A rewriting of the model lost its density at some draws, and was dropped.",)
    return *run(bound)[1:], notes


def centred_on(
    moved: BoundModel, draws: np.ndarray, random: np.random.Generator
) -> tuple[BoundModel, np.ndarray]:
    """The model centred to suit `draws` in its own coordinates, and those draws in the new."""
    positions = located(moved, draws)
    if "evidence" not in moved.data.constants or len(draws) < _DRAWS_TO_CENTRE // 10:
        return moved, positions
    some = positions[random.permutation(len(positions))[:_DRAWS_TO_CENTRE]]
    gradients = np.array([moved.value_and_grad(position)[1] for position in some])
    if not np.isfinite(gradients).all():
        return moved, positions
    moved = recentre(moved, some[None], gradients[None])[0]
    return moved, located(moved, draws)
