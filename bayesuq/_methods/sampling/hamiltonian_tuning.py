"""Warm-up of Hamiltonian chains: their mass matrix, step size and least trajectory length."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bayesuq._methods.sampling.chains import Chains, Progress, Trace
from bayesuq._methods.sampling.curvature_directions import crossed_effects, with_curvature
from bayesuq._methods.sampling.trajectories import HamiltonianControls
from bayesuq._methods.sampling.whitening import Whitening, learn_whitening
from bayesuq._seeds import generator

# A window of warm-up: (transitions, most states in a trajectory). Long trajectories under a poor
# mass matrix are most of a usual warm-up's cost, and teach little more than short ones.
Window = tuple[int, float]
_ALONE = ((5, 16), (5, 16), (10, 16), (10, 32), (15, 32), (15, 32), (20, 32), (20, 32))
_CLIMBING = (20, 64)
_TOGETHER = ((25, 32), (35, 64), (60, 256), (80, np.inf), (100, np.inf))
_MAX_AUTOCORRELATION_TIME = 3
# Gradients of fewer operations are a small part of a fit's time, so longer trajectories pay sooner.
_TRIFLING_WORK, _MAX_TIME_IF_TRIFLING = 1e4, 1.5


@dataclass(eq=False)
class WarmUp:
    """Tunes chains in place.

    Attributes:
        revise: Called after each window that the chains learn from together, before they do. It
            may give them another `bound` of the same shapes, with new positions (the
            abandoned too) and whitenings, and then returns the window in those coordinates.
        notes: What happened that the user should know.
    """

    chains: Chains
    target_accept: float
    progress: Progress
    revise: Callable[[Chains, Trace], Trace] = lambda chains, window: window
    notes: list[str] = field(default_factory=list)

    def adapt(self, total: int) -> None:
        """Tune each chain alone until it has arrived, then all together."""
        alone, together = _windows(total)
        self._arrive(alone, total)
        moved: set[int] = set()
        for index, window in enumerate(together):
            trace = self.revise(self.chains, self._run(window, self.progress))
            stranded = _stranded(self.chains, trace) if index < len(together) - 1 else []
            _pool(self.chains, trace, stranded)
            moved.update(stranded)
        if moved:
            self.notes.append(
                f"{len(moved)} of {len(self.chains.members)} chains were stuck where the posterior "
                "has negligible mass, and were moved during warm-up to draws of the others."
            )

    def resume(self, earlier: Trace, total: int) -> None:
        """Tune by an earlier fit's draws. If the chains stay among them, skip the first windows."""
        _pool(self.chains, earlier := self.revise(self.chains, earlier), [])
        drift = _heights(self._run(_CLIMBING, lambda count: None)) - earlier.statistics["lp"].mean()
        together = _windows(total)[1][-2:]
        if not np.abs(drift).max() < 2 + np.sqrt(self.chains.bound.size) or len(together) < 2:
            return self.adapt(total)
        self.progress((total - sum(count for count, _ in together)) * len(self.chains.members))
        for window in together:
            _pool(self.chains, self.revise(self.chains, self._run(window, self.progress)), [])
        self.notes.append("Warm-up was shortened, since the earlier draws gave its first tuning.")
        return None

    def settle(self, count: int) -> float:
        """Fix the step sizes, and return the fewest states that a trajectory should have.

        Along a curved ridge, a whitened trajectory turns long before it has crossed the posterior.
        Running on gains distance in proportion to its cost, where a new trajectory gains the root.
        """
        controls = HamiltonianControls(2 / (2 + np.arange(count)) ** 0.75, self.target_accept)
        trace = self.chains.advance(count, controls, self.progress)
        if count * len(self.chains.members) < 200 or count < 50:
            return 0
        jumps = np.mean(np.diff(trace.positions, axis=1) ** 2, axis=(0, 1))
        if not jumps.all():
            return 0
        # The autocorrelation time of the slowest coordinate, were it a first-order autoregression.
        slowest = np.max(4 * trace.positions.var(axis=1).mean(axis=0) / jumps) - 1
        is_trifling = self.chains.bound.structure.work < _TRIFLING_WORK
        if slowest < (_MAX_TIME_IF_TRIFLING if is_trifling else _MAX_AUTOCORRELATION_TIME):
            return 0
        slowest = max(slowest, _MAX_AUTOCORRELATION_TIME)
        return float((trace.statistics["n_steps"].mean() + 1) * np.sqrt(slowest) / 2)

    def _run(self, window: Window, progress: Progress) -> Trace:
        count, max_states = window
        gains = 2 / np.sqrt(1 + np.arange(count))
        controls = HamiltonianControls(gains, self.target_accept, max_states=max_states)
        return self.chains.advance(count, controls, progress, keep_gradients=True)

    def _arrive(self, windows: list[Window], spare: int) -> None:
        """Run the windows, then up to `spare` more transitions while a chain still climbs.

        A chain that is only late must not be taken for stranded: it may be bound for another mode.
        """
        heights = [self._tune_alone(window, self.progress) for window in windows]
        noise, extra = 5 + 2 * np.sqrt(self.chains.bound.size), 0
        while len(heights) > 1 and extra < spare and np.max(heights[-1] - heights[-2]) > noise:
            heights.append(self._tune_alone(_CLIMBING, lambda count: None))
            extra += _CLIMBING[0]
        if extra:
            self.notes.append(
                f"The chains started far away, so warm-up took {extra} more transitions."
            )

    def _tune_alone(self, window: Window, progress: Progress) -> np.ndarray:
        """Run a window, whiten each chain by its own draws, and return their log densities."""
        trace = self._run(window, progress)
        for chain, own in zip(self.chains.members, _whitenings(self.chains, trace), strict=True):
            chain.whitening = own
        return _heights(trace)


def _windows(total: int) -> tuple[list[Window], list[Window]]:
    """Both phases' windows, scaled to `total` transitions. Short ones join the next."""
    shares, caps = zip(*_ALONE, *_TOGETHER, strict=True)
    phases: tuple[list[Window], list[Window]] = [], []
    done = 0
    for index, end in enumerate(np.cumsum(shares) * total // sum(shares)):
        if end - done >= 5 or done < end == total:
            phases[index >= len(_ALONE)].append((int(end) - done, caps[index]))
            done = int(end)
    return phases


def _heights(trace: Trace) -> np.ndarray:
    """Each chain's mean log density in the second half of a window."""
    return trace.statistics["lp"][:, trace.positions.shape[1] // 2 :].mean(axis=1)


def _whitenings(chains: Chains, trace: Trace) -> list[Whitening]:
    return [
        learn_whitening(positions[None], gradients[None], chain.whitening)
        for chain, positions, gradients in zip(chains.members, *trace[:2], strict=True)
    ]


def _stranded(chains: Chains, trace: Trace) -> list[int]:
    """Chains whose surroundings hold a negligible share of the mass that another's do.

    A low density is not enough, since a low, wide mode can hold most of the mass. The margin
    grows with the dimension, as the error of the estimated volumes does.
    """
    height, margin = _heights(trace), 20 + chains.bound.size / 2
    if np.ptp(height) < margin:
        return []
    mass = height + [whitening.log_volume for whitening in _whitenings(chains, trace)]
    best = np.argmax(mass)
    return np.flatnonzero((height < height[best] - margin) & (mass < mass[best] - margin)).tolist()


def _pool(chains: Chains, trace: Trace, stranded: list[int]) -> None:
    """Give all chains one whitening, and move the stranded to draws of the others."""
    sound = [row for row in range(len(chains.members)) if row not in stranded]
    rows = sound if stranded else slice(None)
    previous = chains.members[sound[0]].whitening
    whitening = learn_whitening(trace.positions[rows], trace.gradients[rows], previous)
    if chains.temperature == 1 and (is_effect := crossed_effects(chains.bound)) is not None:
        centre = trace.positions[rows][:, trace.positions.shape[1] // 2 :].mean(axis=(0, 1))
        whitening = with_curvature(whitening, chains.bound, is_effect, centre)
    for row, chain in enumerate(chains.members):
        chain.whitening = whitening
        if row in stranded:
            random, count = generator(chain.key), trace.positions.shape[1]
            chain.abandoned.append(chain.position)
            donor = random.choice(sound)
            chain.position = trace.positions[donor, random.integers(count // 2, count)]
            chain.step_size = chains.members[donor].step_size
