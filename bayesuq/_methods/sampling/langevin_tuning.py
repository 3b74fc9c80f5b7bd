"""Where stochastic-gradient chains start, and how they choose their scales and step size."""

from collections.abc import Callable

import numpy as np

from bayesuq._errors import InferenceError
from bayesuq._methods.optimising.objective import Loss, Member
from bayesuq._methods.optimising.training import Trainer
from bayesuq._methods.sampling import hamiltonian
from bayesuq._methods.sampling.chains import Chains, Kernel
from bayesuq._methods.sampling.langevin import Dynamics, Frame, Schedule, Walk, Walker
from bayesuq._methods.sampling.launching import chains_at_modes
from bayesuq._methods.sampling.trajectories import fixed_length
from bayesuq._methods.sampling.whitening import Whitening, learn_whitening
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._runtime.threads import map_members
from bayesuq._seeds import generator, split_key

_WINDOWS = (2, 2, 3, 3, 5, 5, 10, 10, 20, 20, 20)
_TRAINING_EPOCHS = 10
_HAMILTONIAN_TRANSITIONS = 200
_NUM_PROBES = 12
# The step, in units of the stiffest direction's sd. The integrator is unstable at 2.
_STIFF_STEP = 0.5
# The share by which gradient noise may raise the variance of the draws.
_HEATING = 0.05

Start = tuple[np.ndarray, Whitening]


def start_walkers(
    dynamics: Dynamics, key: np.ndarray, count: int, *, precondition: bool
) -> list[Walker]:
    """Walkers in the posterior's bulk, each found by a search of its own."""
    bound = dynamics.bound
    search_key, *keys = split_key(key, count + 1)
    search = _trained if bound.treatment.train_stochastically else _near_modes
    controlled = bool(dynamics.batch_size) and not bound.treatment.train_stochastically
    walkers = []
    for (position, whitening), own in zip(search(dynamics, search_key, count), keys, strict=True):
        random = generator(own)
        if not precondition:
            whitening = Whitening.diagonal(np.ones(bound.size))
        velocity, anchor = random.standard_normal(bound.size), position if controlled else None
        walkers.append(Walker(position.astype(float), velocity, whitening, anchor, random))
    return walkers


def _near_modes(dynamics: Dynamics, key: np.ndarray, count: int) -> list[Start]:
    bound, temperature = dynamics.bound, dynamics.temperature
    if at_modes := chains_at_modes(bound, key, count, temperature):
        return [(chain.position, chain.whitening) for chain in at_modes]
    # With no mode to find, as in a centred hierarchy, a little HMC reaches the bulk instead.
    kernel = Kernel(fixed_length, 8, jitter=0.7)
    chains = Chains(bound, kernel, key, count=count, temperature=temperature, target_accept=0.8)
    with bar("starting", count * _HAMILTONIAN_TRANSITIONS) as progress:
        hamiltonian.adapt(chains, _HAMILTONIAN_TRANSITIONS, progress)
    return [(chain.position, chain.whitening) for chain in chains.members]


def _trained(dynamics: Dynamics, key: np.ndarray, count: int) -> list[Start]:
    trainer_key, *keys = split_key(key, count + 1)
    rows = dynamics.bound.num_rows or 1
    num_steps = int(np.clip(_TRAINING_EPOCHS * rows / (dynamics.batch_size or rows), 1000, 8000))
    trainer = Trainer(
        dynamics.bound,
        trainer_key,
        num_steps=num_steps,
        batch_size=dynamics.batch_size,
        augment=dynamics.augment,
    )
    run, starts = trainer.prepare(Loss(), Member(), False), []
    # A scale that is optimised along with the weights under it shrinks both to zero.
    frozen = trainer.scales.of_priors
    with bar("optimising", count * num_steps) as progress:
        for own in keys:
            start_key, run_key = split_key(own, 2)
            found = run(
                trainer.start(start_key), run_key, Member(), frozen=frozen, advance=progress
            )
            starts.append((found.position, Whitening.diagonal(trainer.units)))
    return starts


def warm_up(
    dynamics: Dynamics,
    walkers: list[Walker],
    num_steps: int,
    progress: Callable[[int], object],
    *,
    step_size: float | None,
    precondition: bool,
) -> None:
    """Run windows of steps, after each of which the scales, anchors and step size are renewed."""
    bound, caution = dynamics.bound, 1.0
    if precondition and bound.treatment.train_stochastically:
        for walker in walkers:
            _even_out(bound, walker, np.mean(_gradients(Frame(dynamics, walker)) ** 2, axis=0))
    for count in np.diff(np.cumsum([0, *_WINDOWS]) * num_steps // sum(_WINDOWS)):
        if count == 0:
            continue
        _set_step_size(dynamics, walkers, step_size, caution)
        draws = (
            1
            if bound.treatment.train_stochastically
            else min(count, max(2**20 // bound.size, 16), 200)
        )
        schedule = Schedule.constant(count, draws)
        walk = dynamics.advance(walkers, schedule, progress, keep_gradients=True)
        # A network's idle units wake with a jolt at any step size.
        if walk.faults.max() > (1 if bound.treatment.train_stochastically else 0):
            caution = max(0.7 * caution, 0.1)
        if precondition:
            _learn_scales(bound, walkers, walk)
        for walker, positions in zip(walkers, walk.positions, strict=True):
            if walker.anchor is not None:
                walker.anchor = _sound(bound, positions.mean(axis=0), walker.anchor)
    _set_step_size(dynamics, walkers, step_size, caution)


def _sound(bound: BoundModel, position: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    value, gradient = bound.value_and_grad(position)
    return position if np.isfinite(value) and np.isfinite(gradient).all() else otherwise


def _learn_scales(bound: BoundModel, walkers: list[Walker], walk: Walk) -> None:
    if bound.treatment.train_stochastically:
        for walker, moments in zip(walkers, walk.moments, strict=True):
            _even_out(bound, walker, moments[:, 3].mean(axis=0))
    elif walk.positions.shape[1] >= 16:
        shared = learn_whitening(walk.positions.astype(float), walk.gradients, walkers[0].whitening)
        for walker in walkers:
            walker.whitening = shared


def _even_out(bound: BoundModel, walker: Walker, power: np.ndarray) -> None:
    """Rescale weights so that `power`, (size,), their gradients' mean square, becomes about 1.

    An idle unit feels only its prior, yet may wake at any step, so its layer sets a floor.
    """
    for block in bound.layout.values():
        if block.stop > block.start:
            power[block.start : block.stop] += 0.02 * power[block.start : block.stop].mean()
    walker.whitening = Whitening.diagonal(walker.whitening.scale / np.sqrt(np.fmax(power, 0.25)))


def _set_step_size(
    dynamics: Dynamics, walkers: list[Walker], given: float | None, caution: float
) -> None:
    """The largest step that is well within stability and that gradient noise barely heats."""
    if given is None:
        frames = [Frame(dynamics, walker) for walker in walkers]
        stiffness, noise = zip(*map_members(_probe, frames), strict=True)
        pooled = np.mean(noise, axis=0)
        # No useful step keeps every one of a network's weights cool.
        variance = pooled.mean() if dynamics.bound.treatment.train_stochastically else pooled.max()
        if not 0 < np.mean(stiffness) < np.inf:
            raise InferenceError(
                "No step size could be chosen, since the density is flat or undefined around the "
                "chains. Check that the posterior is proper, pass step_size, or use nuts."
            )
        sizes = _STIFF_STEP / np.sqrt(np.mean(stiffness)) * 0.95 ** np.arange(600)
        heating = sizes**2 * variance / (4 * np.tanh(dynamics.friction * sizes / 2))
        given = caution * sizes[min(np.sum(heating > _HEATING), len(sizes) - 1)]
    for walker in walkers:
        walker.step_size = float(given)


def _gradients(frame: Frame) -> np.ndarray:
    """Whitened gradients, (probes, size), where the walker stands, each on another minibatch."""
    here = np.zeros_like(frame.walker.position)
    batches = frame.walker.random.integers(2**32, size=_NUM_PROBES)
    return np.array([frame.gradient(here, batch) for batch in batches])


def _probe(frame: Frame) -> tuple[float, np.ndarray]:
    """The largest curvature, by power iteration, and each gradient's variance over minibatches."""
    random, size = frame.walker.random, len(frame.walker.position)
    batch, direction = int(random.integers(2**32)), random.standard_normal(size)
    base, stiffness = frame.gradient(np.zeros(size), batch), 0.0
    # Differences over about one step see the kinks that a second derivative would miss.
    reach = frame.walker.step_size or 1e-3
    for _ in range(_NUM_PROBES):
        moved = frame.gradient(direction * reach / np.linalg.norm(direction), batch)
        if not (moved.any() and (moved - base).any()):
            direction = -direction
            continue
        direction = moved - base
        stiffness = float(np.linalg.norm(direction)) / reach
    return stiffness, _gradients(frame).var(axis=0, ddof=1)
