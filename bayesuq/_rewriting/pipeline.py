"""The one list of rewrites, applied in turn, held against the original density, and undone."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from bayesuq._analysis.findings import Finding
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import in_model_coordinates
from bayesuq._rewriting.centring import CENTRE
from bayesuq._rewriting.integrated import INTEGRATE
from bayesuq._rewriting.merged_rows import MERGE_ROWS
from bayesuq._rewriting.neighbours import LIST_NEIGHBOURS
from bayesuq._rewriting.rewrite import Loss, Rewrite, Rewritten
from bayesuq._rewriting.sufficient import SUMMARISE
from bayesuq._seeds import derive_key, generator

Answer = TypeVar("Answer")
REWRITES: list[Rewrite] = [SUMMARISE, MERGE_ROWS, LIST_NEIGHBOURS, INTEGRATE, CENTRE]
_NUM_AUDITED = 4
_DROPPED = Finding("rewrites", "a rewrite lost the density at some draws, and was dropped")


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A model after all the rewrites that apply.

    Attributes:
        bound: What a method works on. A sampler may replace it by one with another state.
        applied: Each rewrite that changed the model, in order.
        findings: One for every rewrite, applied or declined.
    """

    original: BoundModel
    bound: BoundModel
    applied: tuple[tuple[Rewrite, Rewritten], ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        applied = [rewritten.finding for _, rewritten in self.applied]
        return tuple(each.note for each in self.findings if each in applied or each is _DROPPED)

    def lift(self, positions: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions, (..., size), in the model's own coordinates, with whatever was lost drawn.

        Also how much lower the log density is at each there.
        """
        if self.bound.coordinates == self.original.coordinates:
            return positions, np.zeros(positions.shape[:-1])
        self.bound.density  # noqa: B018 (compiles beside the next program)
        return in_model_coordinates(self.bound, positions, key)

    def keeps_density(self, positions: np.ndarray, lifted: np.ndarray, excess: np.ndarray) -> bool:
        """At a few of these positions. That tests the conditional of what was drawn, too."""
        flat, whole = (each.reshape(-1, each.shape[-1]) for each in (positions, lifted))
        audited = np.linspace(0, len(flat) - 1, min(len(flat), 4 * _NUM_AUDITED)).astype(int)
        claimed = np.array(
            [self.bound.value_and_grad(flat[i])[0] - excess.flat[i] for i in audited]
        )
        actual = np.array([self.original.value_and_grad(whole[i])[0] for i in audited])
        finite, rounding = np.isfinite(actual), np.finfo(self.original.dtype).eps ** 0.6
        agree = np.allclose(claimed[finite], actual[finite], rounding, 1e-3 + 1e3 * rounding)
        return bool(agree and finite.any() and np.isfinite(whole).all())


def may_rewrite(bound: BoundModel, allowed: Collection[Loss]) -> bool:
    """Whether some rewrite is likely to apply. If so, the model as written may need no program."""
    return any(each.is_likely(bound) for each in REWRITES if not _barred(each, bound, allowed))


def rewritten(bound: BoundModel, allowed: Collection[Loss]) -> Pipeline:
    """After each rewrite that loses no more than is `allowed`, and passes the audit."""
    attempts = dict.fromkeys(REWRITES, 0)
    while True:
        stages = list(_stages(bound, allowed, attempts))
        if not stages[-1].applied or _passes_audit(stages[-1]):
            return stages[-1]
        culprit = next(stage for stage in stages if stage.applied and not _passes_audit(stage))
        attempts[culprit.applied[-1][0]] += 1


def with_rewrites(
    bound: BoundModel,
    allowed: Collection[Loss],
    run: Callable[[Pipeline], Answer | None],
) -> Answer:
    """`run` on the rewritten model; if that gives `None`, on the model as it was written."""
    pipeline = rewritten(bound, allowed)
    if (answer := run(pipeline)) is None:
        answer = run(Pipeline(bound, bound, findings=(_DROPPED,)))
    assert answer is not None
    return answer


def _barred(rewrite: Rewrite, bound: BoundModel, allowed: Collection[Loss]) -> Finding | None:
    if bound.treatment.train_stochastically:
        return Finding(rewrite.name, "networks are left as they are", "guessed")
    if not rewrite.loses <= set(allowed):
        return Finding(rewrite.name, "the method's settings rule it out", "declared")
    return None


def _stages(
    original: BoundModel, allowed: Collection[Loss], attempts: dict[Rewrite, int]
) -> Iterator[Pipeline]:
    """The pipeline before the first rewrite, and after each."""
    yield (stage := Pipeline(original, original))
    for rewrite, attempt in attempts.items():
        found = _barred(rewrite, original, allowed) or rewrite.apply(original, stage.bound, attempt)
        if isinstance(found, Finding):
            if attempt:
                claim = "it did not give the model's own density, and was dropped"
                found = Finding(rewrite.name, claim, "tested")
            stage = replace(stage, findings=(*stage.findings, found))
        else:
            applied, findings = (*stage.applied, (rewrite, found)), (*stage.findings, found.finding)
            stage = Pipeline(original, found.bound, applied, findings)
        yield stage


def _passes_audit(pipeline: Pipeline) -> bool:
    key = derive_key(0, "audit")
    points = generator(key).uniform(-1, 1, (_NUM_AUDITED, pipeline.bound.size))
    # Unscaled inputs may overflow at all but the smallest.
    points *= np.geomspace(1, 1e-4, _NUM_AUDITED)[:, None]
    return pipeline.keeps_density(points, *pipeline.lift(points, key))
