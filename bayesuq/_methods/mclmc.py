"""An ensemble of microcanonical Langevin chains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.sampling.launching import chains_at_modes, scattered_chains, trained_chains
from bayesuq._methods.sampling.microcanonical import Chain, Dynamics, Stretch
from bayesuq._methods.sampling.tempering import require_between, temperature_notes
from bayesuq._methods.sampling.whitening import Whitening, learn_whitening
from bayesuq._model.bound import BoundModel
from bayesuq._model.problem import Problem, bound_model
from bayesuq._progress import bar
from bayesuq._seeds import split_key


@dataclass(frozen=True)
class _Regime:
    """Defaults and tolerances for one kind of model.

    Attributes:
        target_error: The mean squared energy error of a step, per dimension, to tune for.
        max_error: The most that it may reach. Tuning discounts outliers, and the check does not.
        max_divergent: The share of steps that may be undone.
        sampling_gain: How fast step sizes keep adapting after warm-up.
        draws_per_window: The most draws from which a window of warm-up learns.
    """

    num_chains: int
    num_warmup: int
    num_draws: int
    target_error: float
    max_error: float
    max_divergent: float
    sampling_gain: float
    draws_per_window: int


_ORDINARY = _Regime(4, 2000, 1000, 1e-4, 5e-4, 0.0, 0.0, 250)
# A network keeps drifting into steeper regions, and long steps gain more than their bias costs.
_NETWORK = _Regime(8, 3000, 125, 1e-3, 1e-2, 0.01, 0.001, 32)
_NETWORK_THINNING = 64
# Steps. A network's posterior is far wider than warm-up can measure, and is crossed by coasting.
_NETWORK_MEMORY = 1000
_MAX_THINNING = 50
_MAX_HALVINGS = 3

# Windows of warm-up: (share of the steps, gain). The last only settles the step size.
_EARLY = ((1, 0.05),) * 4 + ((2, 0.03),) * 4 + ((4, 0.02),) * 3
_LATE = ((6, 0.02), (8, 0.01), (10, 0.01), (14, 0.01), (10, 0.004))


@dataclass(frozen=True, kw_only=True)
class MCLMC(Method):
    """Microcanonical Langevin Monte Carlo from optimised starts: the sampler for networks.

    Each chain starts from an optimisation of its own (Sommer et al. 2025) and moves at constant
    speed with a slowly randomised direction (Robnik and Seljak 2023). Warm-up learns a metric, the
    step size and the distance over which the direction is forgotten. No step is accepted or
    rejected, so draws carry a small bias, which a check on the energy error bounds.

    A step costs two gradients. Counts left at `None` are chosen for the model.

    Attributes:
        num_draws: Draws kept from each chain: 1,000, or 125 for a network.
        num_warmup: Steps that each chain spends on tuning: 2,000, or 3,000 for a network.
        num_steps: Steps of each chain after warm-up, rounded up to a multiple of `num_draws`. By
            default draws are about a decoherence length apart, or 64 steps for a network.
        num_chains: Chains, which run in parallel: 4, or 8 for a network.
        temperature: Divides the whole log posterior of the constrained values, prior included.
    """

    name: ClassVar[str] = "mclmc"

    num_draws: int | None = None
    num_warmup: int | None = None
    num_steps: int | None = None
    num_chains: int | None = None
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "temperature", 0)

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        regime = _NETWORK if bound.treatment.train_stochastically else _ORDINARY
        start_key, warmup_key, *sampling_keys = split_key(key, 3 + _MAX_HALVINGS)
        dynamics = Dynamics(bound, self.temperature, regime.target_error)
        chains, windows = self._launch(bound, start_key, self.num_chains or regime.num_chains)
        num_warmup = regime.num_warmup if self.num_warmup is None else self.num_warmup
        with bar("warm-up", len(chains) * num_warmup) as progress:
            _warm_up(dynamics, chains, warmup_key, progress, regime, windows, num_warmup)

        num_draws, notes = self.num_draws or regime.num_draws, temperature_notes(self.temperature)
        for halvings, sampling_key in enumerate(sampling_keys):
            thinning = self._thinning(bound, chains, num_draws)
            with bar("sampling", len(chains) * num_draws * thinning) as progress:
                stretch = dynamics.advance(
                    chains,
                    sampling_key,
                    progress,
                    num_draws=num_draws,
                    thinning=thinning,
                    gain=regime.sampling_gain,
                    keep_gradients=False,
                )
            checks = _checks(stretch, thinning, regime)
            if (
                bound.treatment.train_stochastically
                or halvings == _MAX_HALVINGS
                or all(c.passed for c in checks)
            ):
                break
            for chain in chains:
                chain.step_size /= 2
        if halvings:
            notes += (
                f"The energy error was too large, so sampling restarted with steps {2**halvings} "
                "times smaller.",
            )
        return Approximation(
            stretch.positions,
            markov=True,
            sample_stats={
                "lp": stretch.log_density,
                "step_size": stretch.step_size,
                "diverging": stretch.divergences > 0,
            },
            checks=checks,
            notes=notes,
            info={
                "num_steps": num_draws * thinning,
                "decoherence_length": np.array([chain.decoherence_length for chain in chains]),
            },
        )

    def _launch(
        self, bound: BoundModel, key: np.ndarray, count: int
    ) -> tuple[list[Chain], tuple[tuple[int, float], ...]]:
        """The chains, and the windows of warm-up that they need."""
        if bound.treatment.train_stochastically:
            return trained_chains(bound, key, count), _EARLY + _LATE
        if chains := chains_at_modes(bound, key, count, self.temperature):
            return chains, _LATE
        return scattered_chains(bound, key, count), _EARLY + _LATE

    def _thinning(self, bound: BoundModel, chains: list[Chain], num_draws: int) -> int:
        if self.num_steps is not None:
            return -(-self.num_steps // num_draws)
        if bound.treatment.train_stochastically:
            return _NETWORK_THINNING
        steps = np.median([chain.decoherence_length / chain.step_size for chain in chains])
        return int(min(np.ceil(1.5 * steps), _MAX_THINNING))


def _warm_up(
    dynamics: Dynamics,
    chains: list[Chain],
    key: np.ndarray,
    progress: Callable[[int], object],
    regime: _Regime,
    windows: tuple[tuple[int, float], ...],
    num_warmup: int,
) -> None:
    shares = np.cumsum([share for share, _ in windows])
    ends, done = shares * num_warmup // shares[-1], 0
    for index, window_key in enumerate(split_key(key, len(windows))):
        steps, is_last = int(ends[index]) - done, index == len(windows) - 1
        if steps < (1 if is_last else 16):
            continue
        thinning = -(-steps // regime.draws_per_window)
        done += steps - steps % thinning
        stretch = dynamics.advance(
            chains,
            window_key,
            progress,
            num_draws=steps // thinning,
            thinning=thinning,
            gain=windows[index][1],
        )
        if dynamics.bound.treatment.train_stochastically:
            for chain, gradients in zip(chains, stretch.gradients, strict=True):
                if not is_last:
                    chain.whitening = _gradient_scales(dynamics.bound, gradients)
                chain.decoherence_length = _NETWORK_MEMORY * max(chain.step_size, 1.0)
        elif not is_last:
            _learn(chains, stretch, pool=index >= len(windows) - len(_LATE))


def _learn(chains: list[Chain], stretch: Stretch, *, pool: bool) -> None:
    """Set each chain's metric, and its decoherence length to the size of the region it covered."""
    positions, gradients = stretch.positions.astype(float), stretch.gradients
    shared = learn_whitening(positions, gradients, chains[0].whitening) if pool else None
    for chain, own, pulls in zip(chains, positions, gradients, strict=True):
        whitening = shared or learn_whitening(own[None], pulls[None], chain.whitening)
        moves = (own - own.mean(axis=0)) / whitening.scale
        along = moves @ whitening.directions.T
        white = moves + (along * (1 / whitening.stretch - 1)) @ whitening.directions
        chain.whitening = whitening
        chain.decoherence_length = np.sqrt(max(white.var(axis=0).sum(), own.shape[1]) + 1)


def _gradient_scales(bound: BoundModel, gradients: np.ndarray) -> Whitening:
    """Units in which every weight's gradient, (draws, size), is about as large.

    An idle unit feels only its prior, yet may wake at any step, so its layer sets a floor.
    """
    power = np.mean(gradients**2, axis=0)
    for block in bound.layout.values():
        if block.stop > block.start:
            power[block.start : block.stop] += 0.1 * power[block.start : block.stop].mean()
    return Whitening.diagonal(np.where(power > 0, power, 1.0) ** -0.5)


def _checks(stretch: Stretch, thinning: int, regime: _Regime) -> tuple[Check, ...]:
    error, bound = stretch.energy_error.mean(axis=1).max(), regime.max_error
    share = stretch.divergences.mean() / thinning
    return (
        Check.at_most(
            "energy_error",
            error,
            bound,
            f"The squared energy error of a step is {error:.2g} per dimension, above {bound:g}, "
            "so the draws may be biased. Raise num_warmup, or use nuts.",
        ),
        Check.at_most(
            "divergences",
            share,
            regime.max_divergent,
            f"{stretch.divergences.sum():.0f} steps ({share:.2%}) met an undefined density or a "
            "sudden change of scale and were undone, so part of the posterior may be missed. "
            "Write hierarchies non-centred, and give bounded quantities a distribution with that "
            "support.",
        ),
    )
