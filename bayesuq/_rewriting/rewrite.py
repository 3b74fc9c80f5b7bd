"""What a rewrite is: another model with the same posterior, which a method finds easier."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from bayesuq._analysis.findings import Finding
from bayesuq._model.bound import BoundModel

# What a method may have to do without: single rows, the model's own coordinates, or some latents.
Loss = Literal["rows", "coordinates", "latents"]


class Rewritten(NamedTuple):
    """The new model, and what was done.

    `bound.coordinates.to_model` lifts its positions, and `bound.data.states` holds what it learnt.
    """

    bound: BoundModel
    finding: Finding


class Rewrite(NamedTuple):
    """An entry of the pipeline's list.

    Attributes:
        apply: From the model as written, the model so far and a count of attempts that failed the
            audit: its best choice that is left, or why it has none.
        is_likely: Whether it would apply, as far as can be told without compiling.
    """

    name: str
    loses: frozenset[Loss]
    apply: Callable[[BoundModel, BoundModel, int], Rewritten | Finding]
    is_likely: Callable[[BoundModel], bool] = lambda bound: True
