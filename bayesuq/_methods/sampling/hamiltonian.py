"""Warm-up, sampling and checks for the Hamiltonian samplers."""

from collections.abc import Callable

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation
from bayesuq._methods.sampling.chains import Chains, Kernel, Stretch
from bayesuq._methods.sampling.tempering import temperature_notes
from bayesuq._methods.sampling.whitening import learn_whitening
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar

# A stretch of warm-up: (transitions, most states in a trajectory). Long trajectories under a poor
# metric are most of a usual warm-up's cost, and teach little more than short ones.
Window = tuple[int, float]
_ALONE = ((5, 16), (5, 16), (10, 16), (10, 32), (15, 32), (15, 32), (20, 32), (20, 32))
_CLIMBING = (20, 64)
_TOGETHER = ((25, 32), (35, 64), (60, 256), (80, np.inf), (100, np.inf))
_MAX_HALVINGS = 4
_MAX_AUTOCORRELATION_TIME = 3
_MIN_BFMI = 0.3


def sample(
    bound: BoundModel,
    kernel: Kernel,
    key: np.ndarray,
    *,
    num_chains: int,
    num_warmup: int,
    num_draws: int,
    target_accept: float,
    temperature: float,
) -> Approximation:
    """Warm up, then draw; after a divergence, halve the step size and draw afresh."""
    chains = Chains(
        bound, kernel, key, count=num_chains, temperature=temperature, target_accept=target_accept
    )
    with bar("warm-up", num_chains * num_warmup) as progress:
        settling = num_warmup // 5
        notes = [*temperature_notes(temperature), *adapt(chains, num_warmup - settling, progress)]
        min_states = _settle(chains, settling, progress)
    for halvings in range(_MAX_HALVINGS + 1):
        may_retry = halvings < _MAX_HALVINGS
        with bar("sampling", num_chains * num_draws) as progress:
            positions, _, statistics = chains.advance(
                num_draws,
                progress,
                min_states=min(min_states * 2**halvings, kernel.max_prolonged),
                stop_on_divergence=may_retry,
            )
        if not (may_retry and statistics["diverging"].any()):
            break
        for chain in chains.members:
            chain.step_size /= 2
    if min_states and kernel.max_prolonged:
        notes.append("Some parameters moved slowly, so short trajectories ran on past a U-turn.")
    if halvings:
        notes.append(
            f"Trajectories diverged, so sampling restarted with steps {2**halvings} times smaller."
        )
    statistics["diverging"] = statistics["diverging"].astype(bool)
    statistics["n_steps"] = statistics["n_steps"].astype(int)
    return Approximation(
        positions.astype(bound.dtype, copy=False),
        markov=True,
        sample_stats=statistics,
        checks=_checks(statistics),
        notes=tuple(notes),
        info={"metric_rank": max(len(chain.whitening.stretch) for chain in chains.members)},
    )


def adapt(chains: Chains, total: int, progress: Callable[[int], object]) -> list[str]:
    """Tune each chain alone until it has arrived, then all together. Returns notes."""
    alone, together = _windows(total)
    extra = _arrive(chains, alone, total, progress)
    moved: set[int] = set()
    for index, (count, max_states) in enumerate(together):
        stretch = chains.advance(count, progress, gains=_gains(count), max_states=max_states)
        stranded = _stranded(chains, stretch) if index < len(together) - 1 else []
        _pool(chains, stretch, stranded)
        moved.update(stranded)
    notes = []
    if extra:
        notes.append(f"The chains started far away, so warm-up took {extra} more transitions.")
    if moved:
        notes.append(
            f"{len(moved)} of {len(chains.members)} chains were stuck where the posterior has "
            "negligible mass, and were moved during warm-up to draws of the others."
        )
    return notes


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


def _gains(count: int) -> np.ndarray:
    return 2 / np.sqrt(1 + np.arange(count))


def _arrive(
    chains: Chains, windows: list[Window], spare: int, progress: Callable[[int], object]
) -> int:
    """Run the windows, then up to `spare` more transitions while a chain still climbs.

    A chain that is only late must not be taken for stranded, since it may be bound for another
    mode. Returns the number of extra transitions.
    """
    heights = [_tune_alone(chains, window, progress) for window in windows]
    noise = 5 + 2 * np.sqrt(len(chains.members[0].position))
    extra = 0
    while len(heights) > 1 and extra < spare and np.max(heights[-1] - heights[-2]) > noise:
        heights.append(_tune_alone(chains, _CLIMBING, lambda count: None))
        extra += _CLIMBING[0]
    return extra


def _tune_alone(chains: Chains, window: Window, progress: Callable[[int], object]) -> np.ndarray:
    """Run a window, whiten each chain by its own draws, and return their mean log densities."""
    count, max_states = window
    stretch = chains.advance(count, progress, gains=_gains(count), max_states=max_states)
    for chain, positions, gradients in zip(chains.members, *stretch[:2], strict=True):
        chain.whitening = learn_whitening(positions[None], gradients[None], chain.whitening)
    return stretch.statistics["lp"][:, count // 2 :].mean(axis=1)


def _settle(chains: Chains, count: int, progress: Callable[[int], object]) -> float:
    """Fix the step sizes, and return the fewest states that a trajectory should have.

    Along a curved ridge, a whitened trajectory turns long before it has crossed the posterior.
    Running on gains distance in proportion to its cost, where a new trajectory gains the root.
    """
    if count == 0:
        return 0
    stretch = chains.advance(count, progress, gains=2 / (2 + np.arange(count)) ** 0.75)
    if count * len(chains.members) < 200 or count < 50:
        return 0
    jumps = np.mean(np.diff(stretch.positions, axis=1) ** 2, axis=(0, 1))
    if not jumps.all():
        return 0
    # The autocorrelation time of the slowest coordinate, were it a first-order autoregression.
    slowest = np.max(4 * stretch.positions.var(axis=1).mean(axis=0) / jumps) - 1
    if slowest < _MAX_AUTOCORRELATION_TIME:
        return 0
    return float((stretch.statistics["n_steps"].mean() + 1) * np.sqrt(slowest) / 2)


def _stranded(chains: Chains, stretch: Stretch) -> list[int]:
    """Chains whose surroundings hold a negligible share of the mass that another's do.

    A low density is not enough, since a low, wide mode can hold most of the mass. The margin
    grows with the dimension, as the error of the estimated volumes does.
    """
    height = stretch.statistics["lp"][:, stretch.positions.shape[1] // 2 :].mean(axis=1)
    margin = 20 + stretch.positions.shape[2] / 2
    if np.ptp(height) < margin:
        return []
    volume = [
        learn_whitening(positions[None], gradients[None], chain.whitening).log_volume
        for chain, positions, gradients in zip(chains.members, *stretch[:2], strict=True)
    ]
    mass = height + volume
    best = np.argmax(mass)
    return np.flatnonzero((height < height[best] - margin) & (mass < mass[best] - margin)).tolist()


def _pool(chains: Chains, stretch: Stretch, stranded: list[int]) -> None:
    """Give all chains one whitening, and move the stranded to draws of the others."""
    sound = [row for row in range(len(chains.members)) if row not in stranded]
    rows = sound if stranded else slice(None)
    previous = chains.members[sound[0]].whitening
    whitening = learn_whitening(stretch.positions[rows], stretch.gradients[rows], previous)
    for row, chain in enumerate(chains.members):
        chain.whitening = whitening
        if row in stranded:
            donor, count = chain.random.choice(sound), stretch.positions.shape[1]
            chain.position = stretch.positions[donor, chain.random.integers(count // 2, count)]
            chain.step_size = chains.members[donor].step_size


def _checks(statistics: dict[str, np.ndarray]) -> tuple[Check, ...]:
    count, energy = statistics["diverging"].sum(), statistics["energy"]
    divergences = Check.at_most(
        "divergences",
        count,
        0,
        f"{count} of {energy.size} trajectories diverged even with smaller steps, so part of the "
        "posterior may be missed. Reparameterise: write hierarchies non-centred, and give "
        "bounded quantities a distribution with that support.",
    )
    if energy.shape[1] < 2:
        return (divergences,)
    with np.errstate(all="ignore"):
        bfmi = np.min(np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1))
    reason = (
        f"E-BFMI is {bfmi:.2f}, below {_MIN_BFMI}: the chains move slowly between energy levels "
        "and may miss the tails. Write hierarchies non-centred, or use lighter-tailed priors."
    )
    return divergences, Check.at_least("e_bfmi", bfmi, _MIN_BFMI, reason)
