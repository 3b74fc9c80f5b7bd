"""Samplers that move in a rewritten model, and return draws of the model as it was written."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesuq._diagnostics.mixing import mixing_checks, sd_errors
from bayesuq._methods.base import Approximation
from bayesuq._methods.lifting import RewritingMethod, allowed_losses, run_rewritten
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._methods.sampling.chains import Chains, Trace
from bayesuq._methods.sampling.whitening import Whitening
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._rewriting.centring import Learnt, recentre
from bayesuq._rewriting.integrated import pays_in_a_sampler
from bayesuq._rewriting.rewrite import Loss

# Twice what the checks ask for, since an estimate of the ESS is itself noisy.
_WANTED_ESS = 800
_WANTED_SD_ERROR = 0.06
_TOLERATED_SHORTFALL = 1.43
_ENOUGH_DRAWS = 2000
_MAX_THINNING = 8
# One long stay in a tail can bring the estimate this low. Below it, the chains are stuck.
_HOPELESS_ESS = 30

# Given chains and their last window of warm-up, it may change their coordinates, and the window's.
Revise = Callable[[Chains, Trace], Trace]


@dataclass(frozen=True, kw_only=True)
class RewritingSampler(RewritingMethod):
    """The settings that `NUTS`, which documents them, shares with `HMC` and `MCLMC`."""

    temperature: float = 1.0

    @abstractmethod
    def _sample(self, bound: BoundModel, key: np.ndarray, revise: Revise) -> Approximation:
        """Draws in the coordinates of `bound`, or in the last that `revise` gave the chains."""

    @property
    def _allowed(self) -> frozenset[Loss]:
        # A tempered density's integral is not the integral, tempered.
        marginalize = self.marginalize and self.temperature == 1
        return allowed_losses(reparameterize=self.reparameterize, marginalize=marginalize)

    @property
    def _takes_padding(self) -> bool:
        return True

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        def sample(bound: BoundModel) -> tuple[Approximation, BoundModel]:
            centring = _LearntCentring(bound)
            return self._sample(bound, key, centring.revise), centring.bound

        bound, allowed = bound_model(problem), self._allowed
        if {"coordinates", "latents"} <= allowed and bound.treatment.interpret_parameters:
            allowed -= set() if pays_in_a_sampler(bound) else {"latents"}
        return run_rewritten(bound, allowed, sample, key)


@dataclass(eq=False)
class _LearntCentring:
    bound: BoundModel

    def revise(self, chains: Chains, window: Trace) -> Trace:
        if not self.bound.data.state(Learnt) or window.positions.shape[1] < 10:
            return window
        bound, positions = recentre(self.bound, window.positions, window.gradients)
        flat = positions.reshape(-1, bound.size)
        heights, slopes = zip(*map(bound.value_and_grad, flat), strict=True)
        gradients = np.reshape(slopes, positions.shape).astype(float)
        if not np.isfinite(gradients).all():
            return window
        self.bound = chains.bound = bound
        for chain, own in zip(chains.members, positions, strict=True):
            chain.position = own[-1]
            chain.whitening = Whitening.diagonal(np.ones(bound.size))
        statistics = window.statistics | {"lp": np.reshape(heights, positions.shape[:2])}
        return window._replace(positions=positions, gradients=gradients, statistics=statistics)


def thinned_if_slow(chains: Chains, trace: Trace, controls: Any) -> Trace:
    """`trace`; or, if a hierarchy mixes soundly but slowly, as many draws from a longer run.

    No centring suits effects that multiply each other, and their scales then creep into the tails.
    """
    num_chains, num_draws = trace.positions.shape[:2]
    is_centred = chains.bound.data.state(Learnt)
    if (
        not is_centred
        or num_chains * num_draws < _ENOUGH_DRAWS
        or trace.statistics["diverging"].any()
    ):
        return trace
    checks = mixing_checks({"position": trace.positions}, on_predictions=False)
    effective = min(check.value for check in checks if check.name.startswith("ess"))
    if not effective > _HOPELESS_ESS:
        return trace
    # Ranks hide a rare long stay in a tail, which decides the sd.
    for_sds = min((sd_errors(trace.positions).max() / _WANTED_SD_ERROR) ** 2, _MAX_THINNING / 2)
    if (shortfall := max(_WANTED_ESS / effective, for_sds)) < _TOLERATED_SHORTFALL:
        return trace
    return thinned(chains, trace, controls, min(math.ceil(shortfall), _MAX_THINNING))


def thinned(chains: Chains, trace: Trace, controls: Any, factor: int) -> Trace:
    """As many draws as `trace` has, from it and its continuation to `factor` times the length."""
    num_chains, num_draws = trace.positions.shape[:2]
    with bar("sampling on", num_chains * num_draws * (factor - 1)) as progress:
        kept = np.arange(factor - 1, factor * num_draws, factor) - num_draws
        more = chains.advance(kept[-1] + 1, controls, progress, kept=kept[kept >= 0])
    every = {n: np.hstack([steps, more.statistics[n]]) for n, steps in trace.statistics.items()}
    statistics = {name: steps[:, factor - 1 :: factor] for name, steps in every.items()}
    statistics["diverging"] = every["diverging"].reshape(num_chains, -1, factor).max(axis=2)
    positions = np.hstack([trace.positions[:, factor - 1 :: factor], more.positions])
    return more._replace(positions=positions, statistics=statistics)
