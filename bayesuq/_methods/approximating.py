"""Approximations that work on the rewritten model, as TMB's does, and return every site."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from bayesuq._analysis.starts import initial_positions
from bayesuq._methods.base import Approximation
from bayesuq._methods.lifting import RewritingMethod, run_rewritten
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._methods.variational.densities import Batching, Densities
from bayesuq._methods.variational.paths import best_on_path, refine
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.centring import Learnt, recentre
from bayesuq._seeds import derive_key, generator

_PILOT_ROUNDS = 4
_PILOT_DRAWS = 256
_PILOT_STEPS = 300


@dataclass(frozen=True, kw_only=True)
class RewritingApproximation(RewritingMethod):
    """Subclasses document the two switches."""

    @abstractmethod
    def _approximate(self, bound: BoundModel, key: np.ndarray) -> Approximation:
        """The textbook method, in the coordinates of `bound`."""

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        def approximate(bound: BoundModel) -> tuple[Approximation, BoundModel]:
            if bound.data.state(Learnt):
                bound = _centred_by_pilot(bound, derive_key(int(key[0]), "pilot"))
            return self._approximate(bound, key), bound

        return run_rewritten(bound_model(problem), self._allowed, approximate, key)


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
