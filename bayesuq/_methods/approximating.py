"""Approximations that work on the rewritten model, as TMB's does, and return every site."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bayesuq._analysis.starts import initial_positions
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import InferenceError
from bayesuq._methods.base import Approximation
from bayesuq._methods.correction import MAX_WEIGHTED, has_gaussian_effects, nested, reweighted
from bayesuq._methods.density_checks import check_importance
from bayesuq._methods.lifting import RewritingMethod, run_rewritten
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._methods.variational.densities import Batching, Densities
from bayesuq._methods.variational.paths import best_on_path, refine
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.centring import Learnt, recentre
from bayesuq._rewriting.pipeline import rewritten
from bayesuq._seeds import derive_key, generator

_PILOT_ROUNDS = 4
_PILOT_DRAWS = 256
_PILOT_STEPS = 300
# With more parameters left than this, a joint Gaussian is slow to fit and all but never right.
_MAX_JOINT = 500
_USUAL_DRAWS = 2000


@dataclass(frozen=True, kw_only=True)
class RewritingApproximation(RewritingMethod):
    """Subclasses document the two switches."""

    # Whether a hierarchy's draws may leave the method's family to come nearer the posterior.
    _is_corrected: ClassVar[bool] = True

    @abstractmethod
    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        """The textbook method, in the coordinates of `bound`."""

    @property
    def _num_kept(self) -> int:
        return getattr(self, "num_draws", None) or _USUAL_DRAWS

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound, nested_key = bound_model(problem), derive_key(int(key[0]), "nested")
        if not self._may_nest(bound):
            return self._run_rewritten(bound, key)
        if bound.size > _MAX_JOINT and rewritten(bound, self._allowed).bound.size > _MAX_JOINT:
            return nested(bound, self._num_kept, nested_key) or self._run_rewritten(bound, key)
        try:
            own = self._run_rewritten(bound, key)
        except InferenceError:
            if (other := nested(bound, self._num_kept, nested_key)) is None:
                raise
            return other
        if _is_ok(bound, own) or (other := nested(bound, self._num_kept, nested_key)) is None:
            return own
        # Modes that the first fit met must still be weighed.
        return replace(other, abandoned=own.abandoned, info={**own.info, **other.info})

    def _may_nest(self, bound: BoundModel) -> bool:
        is_allowed = self._is_corrected and "latents" in self._allowed
        return is_allowed and bound.treatment.interpret_parameters and has_gaussian_effects(bound)

    def _run_rewritten(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        def approximate(moved: BoundModel) -> tuple[Approximation, BoundModel]:
            done = ["integrated out"] * (moved.size < bound.size)
            if moved.data.state(Learnt):
                moved = _centred_by_pilot(moved, derive_key(int(key[0]), "pilot"))
                done.append("re-centred")
            answer = self._approximate(moved, key)
            if done and self._is_corrected and moved.size <= MAX_WEIGHTED:
                own, answer = answer, reweighted(moved, answer, derive_key(int(key[0]), "weights"))
                done += ["reweighted"] * (answer.positions is not own.positions)
            info = {**answer.info, "rewrites": ", ".join(done)} if done else answer.info
            return replace(answer, info=info), moved

        return run_rewritten(bound, self._allowed, approximate, key)


def _is_ok(bound: BoundModel, answer: Approximation) -> bool:
    checks = answer.checks
    if answer.log_q is not None and all(check.passed for check in checks):
        checks += check_importance(bound, answer.positions[0], answer.log_q[0])[0]
    return Diagnostics(checks).verdict == "ok"


def _centred_by_pilot(bound: BoundModel, key: np.ndarray) -> BoundModel:
    """With no warm-up to learn the centring from, rough Gaussians supply the draws."""
    random, start = generator(key), initial_positions(bound, key, 1)[0].astype(float)
    for _ in range(_PILOT_ROUNDS):
        exact = bound.astype("float64")
        densities = Densities(exact, Batching())
        if (best := best_on_path(exact, densities, start, random, _PILOT_STEPS)) is None:
            break
        gaussian = refine(best, densities, random)
        draws = gaussian.mean + gaussian.spread(random.standard_normal((_PILOT_DRAWS, bound.size)))
        heights, gradients = densities(draws)
        # A rough Gaussian overshoots, and the gradients far down a slope would swamp the rest.
        is_typical = (heights >= np.nanmedian(heights)) & np.isfinite(gradients).all(axis=1)
        if is_typical.sum() < _PILOT_DRAWS / 4:
            break
        bound, moved = recentre(bound, draws[None, is_typical], gradients[None, is_typical])
        start = np.median(moved[0], axis=0)
    return bound
