"""Warm-up, sampling and checks for the Hamiltonian samplers."""

from collections.abc import Callable

import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation
from bayesuq._methods.chains import Chains, Kernel, Stretch
from bayesuq._methods.tempering import temperature_notes
from bayesuq._methods.whitening import learn_whitening
from bayesuq._problem.problem import Problem
from bayesuq._progress import bar

# Windows of warm-up: (share of the transitions, most states in a trajectory). Long trajectories
# under a poor metric are most of a usual warm-up's cost, and teach little more than short ones.
_ALONE = ((5, 16), (5, 16), (10, 16), (10, 32), (15, 32), (15, 32), (20, 32), (20, 32))
_TOGETHER = ((25, 32), (35, 64), (60, 256), (80, np.inf), (100, np.inf))
_MAX_HALVINGS = 4
_MAX_AUTOCORRELATION_TIME = 3
_MIN_BFMI = 0.3


def sample(
    problem: Problem,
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
        problem, kernel, key, count=num_chains, temperature=temperature, target_accept=target_accept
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
        positions.astype(problem.dtype, copy=False),
        markov=True,
        sample_stats=statistics,
        checks=_checks(statistics),
        notes=tuple(notes),
        info={"metric_rank": max(len(chain.whitening.stretch) for chain in chains.members)},
    )


def adapt(chains: Chains, total: int, progress: Callable[[int], object]) -> list[str]:
    """Tune each chain alone while they are far apart, then all together. Returns notes."""
    windows = (*_ALONE, *_TOGETHER)
    shares = np.cumsum([share for share, _ in windows])
    ends = shares * total // shares[-1]
    notes, done = [], 0
    for index, (end, (_, max_states)) in enumerate(zip(ends, windows, strict=True)):
        count = int(end) - done
        if count < 5 and (count == 0 or end < total):
            continue
        done += count
        gains = 2 / np.sqrt(1 + np.arange(count))
        stretch = chains.advance(count, progress, gains=gains, max_states=max_states)
        if index < len(_ALONE):
            for row, chain in enumerate(chains.members):
                own = stretch.positions[row, None], stretch.gradients[row, None]
                chain.whitening = learn_whitening(*own, chain.whitening)
            continue
        stranded = _stranded(chains, stretch) if index < len(windows) - 1 else []
        _pool(chains, stretch, stranded)
        notes += [
            f"Chain {row} was stuck where the posterior has negligible mass, and was moved during "
            "warm-up to a draw of another chain."
            for row in stranded
        ]
    return notes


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
