"""An ensemble of microcanonical Langevin chains."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._diagnostics.mixing import cannot_certify
from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation
from bayesuq._methods.rewritten import Revise, RewritingSampler
from bayesuq._methods.sampling.chains import Chain, Chains, Progress, Trace, evenly_spaced
from bayesuq._methods.sampling.initial_chains import (
    chains_at_modes,
    scattered_chains,
    trained_chains,
)
from bayesuq._methods.sampling.longer_runs import lengthening, lengthening_notes
from bayesuq._methods.sampling.microcanonical import MicrocanonicalControls, MicrocanonicalKernel
from bayesuq._methods.sampling.tails import tail_checks
from bayesuq._methods.sampling.temperature import require_between, temperature_notes
from bayesuq._methods.sampling.whitening import Whitening, learn_whitening, with_layer_floor
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar

# Windows of warm-up: (share of the steps, gain). The last only settles the step size.
_EARLY = ((1, 0.05),) * 4 + ((2, 0.03),) * 4 + ((4, 0.02),) * 3
_LATE = ((6, 0.02), (8, 0.01), (10, 0.01), (14, 0.01), (10, 0.004))
_MAX_THINNING = 50
_MAX_HALVINGS = 3
# Enough to fit the signal. Any longer and a network fits the noise, which the chain must undo.
_ADAM_STEPS = 500
# Steps. A network's posterior is far wider than warm-up can measure, and is crossed by coasting.
_NETWORK_MEMORY = 1000

Windows = tuple[tuple[int, float], ...]


class _Tuning:
    """Defaults, tolerances and warm-up for an ordinary model.

    Attributes:
        target_error: The mean squared energy error of a step, per dimension, to tune for.
        max_error: The most that it may reach. Tuning discounts outliers, and the check does not.
        max_divergent: The share of steps that may be undone.
        sampling_gain: How fast step sizes keep adapting after warm-up.
        draws_per_window: The most draws from which a window of warm-up learns.
    """

    num_chains, num_warmup, num_draws = 4, 2000, 1000
    target_error, max_error, max_divergent = 1e-4, 5e-4, 0.0
    sampling_gain, draws_per_window = 0.0, 250

    def start(
        self, bound: BoundModel, key: np.ndarray, count: int, temperature: float
    ) -> tuple[list[Chain], Windows]:
        """The chains, and the windows of warm-up that they need."""
        if members := chains_at_modes(bound, key, count, temperature):
            return members, _LATE
        return scattered_chains(bound, key, count, temperature), _EARLY + _LATE

    def learn(self, chains: Chains, trace: Trace, windows_left: int) -> None:
        """Whiten each chain, and set its decoherence length to the size of what it covered."""
        if not windows_left:
            return
        pooled = windows_left < len(_LATE)
        shared = learn_whitening(*trace[:2], chains.members[0].whitening) if pooled else None
        for chain, own, gradients in zip(chains.members, *trace[:2], strict=True):
            whitening = shared or learn_whitening(own[None], gradients[None], chain.whitening)
            moves = (own - own.mean(axis=0)) / whitening.scale
            along = moves @ whitening.directions.T
            white = moves + (along * (1 / whitening.stretch - 1)) @ whitening.directions
            chain.whitening = whitening
            chain.decoherence_length = np.sqrt(max(white.var(axis=0).sum(), own.shape[1]) + 1)

    def thinning(self, members: list[Chain]) -> int:
        steps = np.median([chain.decoherence_length / chain.step_size for chain in members])
        return int(min(np.ceil(1.5 * steps), _MAX_THINNING))


class _NetworkTuning(_Tuning):
    """A network keeps drifting into steeper regions, and long steps gain more than their bias."""

    num_chains, num_warmup, num_draws = 8, 3000, 125
    target_error, max_error, max_divergent = 1e-3, 1e-2, 0.01
    sampling_gain, draws_per_window = 0.001, 32

    def start(
        self, bound: BoundModel, key: np.ndarray, count: int, temperature: float
    ) -> tuple[list[Chain], Windows]:
        members = trained_chains(bound, key, count, _ADAM_STEPS)
        for chain in members:
            chain.whitening = Whitening.diagonal(np.ones(bound.size))
        return members, _EARLY + _LATE

    def learn(self, chains: Chains, trace: Trace, windows_left: int) -> None:
        """Choose units in which every weight's gradient is about as large."""
        for chain, gradients in zip(chains.members, trace.gradients, strict=True):
            if windows_left:
                power = with_layer_floor(np.mean(gradients**2, axis=0), chains.bound.layout, 0.1)
                chain.whitening = Whitening.diagonal(np.where(power > 0, power, 1.0) ** -0.5)
            chain.decoherence_length = _NETWORK_MEMORY * max(chain.step_size, 1.0)

    def thinning(self, members: list[Chain]) -> int:
        return 64


@dataclass(frozen=True, kw_only=True)
class MCLMC(RewritingSampler):
    """Microcanonical Langevin Monte Carlo from optimised starts: the sampler for networks.

    Each chain starts from an optimisation of its own (Sommer et al. 2025) and moves at constant
    speed with a slowly randomised direction (Robnik and Seljak 2023). Warm-up learns a mass matrix,
    the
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
        reparameterize: As for `NUTS`.
        marginalize: As for `NUTS`.

    Examples:
        >>> fitted = bq.fit(model, train, bq.MCLMC(num_draws=500))
        >>> print(fitted.draws["slope"].mean().round())
        2.0
    """

    name: ClassVar[str] = "mclmc"

    num_draws: int | None = None
    num_warmup: int | None = None
    num_steps: int | None = None
    num_chains: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "temperature", 0)

    def _sample(self, bound: BoundModel, key: np.ndarray, revise: Revise) -> Approximation:
        tuning = _NetworkTuning() if bound.treatment.train_stochastically else _Tuning()
        count, num_draws = self.num_chains or tuning.num_chains, self.num_draws or tuning.num_draws
        members, windows = tuning.start(bound, key, count, self.temperature)
        chains = Chains(bound, MicrocanonicalKernel(), self.temperature, members)
        num_warmup = tuning.num_warmup if self.num_warmup is None else self.num_warmup
        with bar("warm-up", count * num_warmup) as progress:
            _warm_up(chains, tuning, windows, num_warmup, progress, revise)

        diverged_at: list[np.ndarray] = []
        factor = 1

        def draw(thinning: int) -> tuple[Trace, np.ndarray]:
            kept = np.arange(thinning - 1, num_draws * thinning, thinning)
            controls = MicrocanonicalControls(tuning.target_error, tuning.sampling_gain)
            with bar("sampling", count * num_draws * thinning) as progress:
                return chains.advance(num_draws * thinning, controls, progress, kept=kept), kept

        for halvings in range(_MAX_HALVINGS + 1):
            thinning = -(-(self.num_steps or 0) // num_draws) or tuning.thinning(members)
            trace, kept = draw(thinning)
            if self.num_steps is None and all(c.passed for c in _checks(trace.statistics, tuning)):
                factor = lengthening(chains.bound, trace.positions, trace.statistics["lp"].size)
                if factor > 1:
                    trace, kept = draw(thinning := thinning * factor)
            diverged = trace.statistics["diverging"].reshape(count, -1, thinning).any(axis=2)
            # A network's loose tolerances hold only for chains that could not be "ok" anyway.
            is_loose = isinstance(tuning, _NetworkTuning) and cannot_certify(trace.positions)
            tuning = tuning if is_loose else _Tuning()
            checks = _checks(trace.statistics, tuning)
            if is_loose or halvings == _MAX_HALVINGS or all(check.passed for check in checks):
                break
            diverged_at.extend(trace.positions[diverged])
            for chain in members:
                chain.step_size /= 2
        heights = trace.statistics["lp"][:, kept]
        if not is_loose:
            checks += tail_checks(
                chains.bound, self.temperature, trace.positions, heights, diverged_at
            )
        notes = temperature_notes(self.temperature) + lengthening_notes(factor)
        if halvings:
            notes += (
                f"The energy error was too large, so sampling restarted with steps {2**halvings} "
                "times smaller.",
            )
        return Approximation(
            trace.positions,
            markov=True,
            sample_stats={
                "lp": heights,
                "step_size": trace.statistics["step_size"][:, kept],
                "diverging": diverged,
            },
            abandoned=chains.abandoned,
            checks=checks,
            notes=notes,
            info={
                "num_steps": num_draws * thinning,
                "temperature": self.temperature,
                "decoherence_length": np.array([chain.decoherence_length for chain in members]),
            },
        )


def _warm_up(
    chains: Chains,
    tuning: _Tuning,
    windows: Windows,
    num_warmup: int,
    progress: Progress,
    revise: Revise,
) -> None:
    for chain in chains.members:
        chain.step_size, chain.decoherence_length = 0.1, np.sqrt(chains.bound.size + 1)
    shares = np.cumsum([share for share, _ in windows])
    ends, done = shares * num_warmup // shares[-1], 0
    for index, (_, gain) in enumerate(windows):
        steps, windows_left = int(ends[index]) - done, len(windows) - 1 - index
        if steps >= (16 if windows_left else 1):
            kept = evenly_spaced(steps, min(steps, tuning.draws_per_window))
            controls = MicrocanonicalControls(tuning.target_error, gain)
            trace = chains.advance(steps, controls, progress, kept=kept, keep_gradients=True)
            trace = revise(chains, trace) if 1 < windows_left < len(_LATE) + 2 else trace
            tuning.learn(chains, trace, windows_left)
            done += steps


def _checks(statistics: dict[str, np.ndarray], tuning: _Tuning) -> tuple[Check, ...]:
    error, bound = statistics["energy_error"].mean(axis=1).max(), tuning.max_error
    undone = statistics["diverging"]
    share = undone.mean()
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
            tuning.max_divergent,
            f"{undone.sum():.0f} steps ({share:.2%}) met an undefined density or a "
            "sudden change of scale and were undone, so part of the posterior may be missed. "
            "Write hierarchies non-centred, and give bounded quantities a distribution with that "
            "support.",
        ),
    )
