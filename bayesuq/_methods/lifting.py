"""Running a method on the rewritten model, for draws of the model as it was written."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation, Method
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.pipeline import Pipeline, may_rewrite, with_rewrites
from bayesuq._rewriting.rewrite import Loss
from bayesuq._seeds import derive_key

# From a model, an answer and the model whose coordinates that is in: a method may learn those.
Run = Callable[[BoundModel], tuple[Approximation, BoundModel]]


@dataclass(frozen=True, kw_only=True)
class RewritingMethod(Method):
    """The two switches, which subclasses document."""

    reparameterize: bool = True
    marginalize: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in "reparameterize", "marginalize":
            if not isinstance(value := getattr(self, setting), bool):
                raise DataError(
                    f"{type(self).__name__}'s {setting} must be True or False; got {value!r}."
                )

    @property
    def _allowed(self) -> frozenset[Loss]:
        """What its settings let rewrites take away."""
        return allowed_losses(reparameterize=self.reparameterize, marginalize=self.marginalize)

    @property
    def _takes_padding(self) -> bool:
        return bool(self._allowed)

    def _may_rewrite(self, bound: BoundModel) -> bool:
        """If so, a program for the model as written may never be needed."""
        return may_rewrite(bound, self._allowed)


def allowed_losses(*, reparameterize: bool, marginalize: bool) -> frozenset[Loss]:
    losses: list[Loss] = ["coordinates"] if reparameterize else []
    return frozenset([*losses, "rows", "latents"] if marginalize else losses)


def run_rewritten(
    bound: BoundModel, allowed: Collection[Loss], run: Run, key: np.ndarray
) -> Approximation:
    """The answer of `run` after the rewrites, lifted, with a note on each."""

    def attempt(pipeline: Pipeline) -> Approximation | None:
        answer, moved = run(pipeline.bound)
        lifted = _lifted(replace(pipeline, bound=moved), answer, derive_key(int(key[0]), "effects"))
        return lifted and replace(lifted, notes=(*pipeline.notes, *lifted.notes))

    return with_rewrites(bound, allowed, attempt)


def _lifted(pipeline: Pipeline, answer: Approximation, key: np.ndarray) -> Approximation | None:
    if not pipeline.applied:
        return answer
    positions, excess = pipeline.lift(answer.positions, key)
    if not pipeline.keeps_density(answer.positions, positions, excess):
        return None
    left = answer.abandoned
    return replace(
        answer,
        positions=positions,
        log_q=None if answer.log_q is None else answer.log_q - excess,
        abandoned=left if left is None or not len(left) else pipeline.lift(left, key)[0],
    )
