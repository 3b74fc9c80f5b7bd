"""Where stochastic-gradient chains start, and how they choose their scales and step size."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from bayesuq._errors import InferenceError
from bayesuq._methods.sampling.chains import Chain, Chains, Progress, Trace, evenly_spaced
from bayesuq._methods.sampling.hamiltonian_tuning import WarmUp
from bayesuq._methods.sampling.initial_chains import (
    chains_at_modes,
    scattered_chains,
    trained_chains,
)
from bayesuq._methods.sampling.langevin import LangevinControls, LangevinKernel
from bayesuq._methods.sampling.trajectories import HamiltonianKernel, fixed_length
from bayesuq._methods.sampling.whitening import Whitening, learn_whitening, with_layer_floor
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._seeds import generator

_WINDOWS = (2, 2, 3, 3, 5, 5, 10, 10, 20, 20, 20)
_TRAINING_EPOCHS = 10
_HAMILTONIAN_TRANSITIONS = 200
_NUM_PROBES = 12
# The step, in units of the stiffest direction's sd. The integrator is unstable at 2.
_STIFF_STEP = 0.5
# The share by which gradient noise may raise the variance of the draws.
_HEATING = 0.05


@dataclass(frozen=True)
class LangevinTuning:
    """Tuning for an ordinary model: starts at modes, control variates and NUTS's mass matrix.

    Attributes:
        step_size: The user's, if any.
    """

    friction: float
    step_size: float | None
    precondition: bool

    num_draws = 1000
    # The statistics of a step that call for smaller ones.
    faults: ClassVar[tuple[str, ...]] = ("clipped", "undone")

    def start(
        self,
        bound: BoundModel,
        kernel: LangevinKernel,
        key: np.ndarray,
        count: int,
        temperature: float,
    ) -> Chains:
        """Chains in the posterior's bulk, each found by a search of its own."""
        members = self._search(bound, kernel, key, count, temperature)
        for chain in members:
            chain.step_size = 0.0
            if not self.precondition:
                chain.whitening = Whitening.diagonal(np.ones(bound.size))
        return Chains(bound, kernel, temperature, members)

    def warm_up(self, chains: Chains, num_steps: int, progress: Progress) -> None:
        """Run windows of steps, after each of which scales, anchors and step size are renewed."""
        caution = 1.0
        for count in np.diff(np.cumsum([0, *_WINDOWS]) * num_steps // sum(_WINDOWS)):
            if count:
                self._set_step_size(chains, caution)
                trace = self._window(chains, count, progress)
                if any(trace.statistics[fault].any() for fault in self.faults):
                    caution = max(0.7 * caution, 0.1)
        self._set_step_size(chains, caution)

    def _search(
        self,
        bound: BoundModel,
        kernel: LangevinKernel,
        key: np.ndarray,
        count: int,
        temperature: float,
    ) -> list[Chain]:
        members = chains_at_modes(bound, key, count, temperature)
        if not members:
            # With no mode to find, as in a centred hierarchy, a little HMC reaches the bulk.
            members = scattered_chains(bound, key, count, temperature)
            chains = Chains(bound, HamiltonianKernel(fixed_length, 8, 0.7), temperature, members)
            with bar("starting", count * _HAMILTONIAN_TRANSITIONS) as progress:
                WarmUp(chains, 0.8, progress).adapt(_HAMILTONIAN_TRANSITIONS)
        for chain in members if kernel.batch_size else ():
            chain.anchor = chain.position, bound.value_and_grad(chain.position)[1]
        return members

    def _window(self, chains: Chains, count: int, progress: Progress) -> Trace:
        bound, members = chains.bound, chains.members
        kept = evenly_spaced(count, min(count, max(2**20 // bound.size, 16), 200))
        controls = LangevinControls(self.friction, 0)
        trace = chains.advance(count, controls, progress, kept=kept, keep_gradients=True)
        if self.precondition and len(kept) >= 16:
            shared = learn_whitening(trace.positions, trace.gradients, members[0].whitening)
            for chain in members:
                chain.whitening = shared
        for chain, mean in zip(members, trace.positions.mean(axis=1), strict=True):
            if chain.anchor is not None:
                value, gradient = bound.value_and_grad(mean)
                if np.isfinite(value) and np.isfinite(gradient).all():
                    chain.anchor = mean, gradient
        return trace

    def _noise(self, variances: np.ndarray) -> float:
        """The variance of a gradient over minibatches that must not heat the chains."""
        return variances.max()

    def _set_step_size(self, chains: Chains, caution: float) -> None:
        """The largest step that is well within stability and that gradient noise barely heats."""
        chosen = self.step_size
        if chosen is None:
            stiffness = _stiffness(chains).mean()
            if not 0 < stiffness < np.inf:
                raise InferenceError(
                    "No step size could be chosen, since the density is flat or undefined around "
                    "the chains. Check that the posterior is proper, pass step_size, or use nuts."
                )
            _, mean, _, power = _moments_in_place(chains)
            noise = self._noise(np.mean(power - mean**2, axis=0)) * _NUM_PROBES / (_NUM_PROBES - 1)
            sizes = _STIFF_STEP / np.sqrt(stiffness) * 0.95 ** np.arange(600)
            heating = sizes**2 * noise / (4 * np.tanh(self.friction * sizes / 2))
            chosen = caution * sizes[min(np.sum(heating > _HEATING), len(sizes) - 1)]
        for chain in chains.members:
            chain.step_size = float(chosen)


class NetworkLangevinTuning(LangevinTuning):
    """Tuning for a network: starts that Adam trained, and scales that even out the gradients."""

    num_draws = 250
    # A network's idle units wake with a jolt at any step size.
    faults = ("undone",)

    def warm_up(self, chains: Chains, num_steps: int, progress: Progress) -> None:
        self._even_out(chains, _moments_in_place(chains)[3])
        super().warm_up(chains, num_steps, progress)

    def _search(
        self,
        bound: BoundModel,
        kernel: LangevinKernel,
        key: np.ndarray,
        count: int,
        temperature: float,
    ) -> list[Chain]:
        rows = bound.num_rows or 1
        steps = int(np.clip(_TRAINING_EPOCHS * rows / (kernel.batch_size or rows), 1000, 8000))
        return trained_chains(bound, key, count, steps, kernel.batch_size, kernel.augment)

    def _window(self, chains: Chains, count: int, progress: Progress) -> Trace:
        controls = LangevinControls(self.friction, 1 / count)
        trace = chains.advance(count, controls, progress, kept=np.arange(0))
        self._even_out(chains, trace.state.moments[:, 3])
        return trace

    def _noise(self, variances: np.ndarray) -> float:
        # No useful step keeps every one of a network's weights cool.
        return variances.mean()

    def _even_out(self, chains: Chains, powers: np.ndarray) -> None:
        """Rescale so that `powers`, (chains, size), the gradients' mean squares, become about 1."""
        for chain, power in zip(chains.members, powers, strict=True):
            if self.precondition:
                floored = np.fmax(with_layer_floor(power, chains.bound.layout, 0.02), 0.25)
                chain.whitening = Whitening.diagonal(chain.whitening.scale / np.sqrt(floored))


def _moments_in_place(chains: Chains) -> np.ndarray:
    """`LangevinState.moments`, (4, chains, size), over minibatches where the chains stand."""
    controls = LangevinControls(1, 1 / _NUM_PROBES, factor=0)
    return chains.advance(_NUM_PROBES, controls, kept=np.arange(0)).state.moments.swapaxes(0, 1)


def _stiffness(chains: Chains) -> np.ndarray:
    """The largest curvature around each chain, by power iteration on one minibatch."""

    def gradients_at(offsets: np.ndarray) -> np.ndarray:
        # Copies keep their keys, and so draw the same minibatch every time.
        copies = [
            replace(chain, position=chain.position + chain.whitening.offsets(offset))
            for chain, offset in zip(chains.members, offsets, strict=True)
        ]
        trace = replace(chains, members=copies).advance(0, LangevinControls(0, 0))
        return trace.state.gradient.astype(float)

    shape = len(chains.members), chains.bound.size
    directions = generator(chains.members[0].key).standard_normal(shape)
    base, stiffness = gradients_at(np.zeros(shape)), np.zeros(shape[0])
    # Differences over about one step see the kinks that a second derivative would miss.
    reach = chains.members[0].step_size or 1e-3
    for _ in range(_NUM_PROBES):
        moved = gradients_at(reach * directions / np.linalg.norm(directions, axis=1)[:, None])
        usable = moved.any(axis=1) & (moved != base).any(axis=1)
        directions = np.where(usable[:, None], moved - base, -directions)
        stiffness = np.where(usable, np.linalg.norm(directions, axis=1) / reach, stiffness)
    return stiffness
