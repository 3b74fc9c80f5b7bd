"""Climbing the parts of a mixture one at a time.

A narrow part is lost under a wide one everywhere but in a volume that shrinks exponentially with
the dimension, so no trial point meets it. Alone, its log density slopes towards it from anywhere.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import JaxRuntimeError

from bayesuq._jaxpr.mixture_parts import mixture_parts
from bayesuq._methods.optimising.quasi_newton import descend, evaluate
from bayesuq._model.bound import BoundModel
from bayesuq._runtime.programs import Program, tracing

# The operations that all climbs may take, and what a call from the host counts as.
_CLIMBING_WORK, _CALL_WORK = 3e8, 5e4
_FEWEST_GRADIENTS = 60
# A part that spans the rows seldom has a peak, since its weight and scale have no prior in it.
_MAX_STEPS, _MAX_STEPS_ON_ROWS = 60, 6
# The climb on the whole density that follows takes about as many gradients.
_FOLLOWING_GRADIENTS = 15
_MAX_COMPONENTS, _FEW_ROWS = 256, 16
_STARTS_TRIED = 8
# A climb that goes this many times the prior's range is on a part with no peak.
_LEASH = 100


class Outline(NamedTuple):
    """The shapes of a density's parts, and whether it may hide a mode from a few trial points."""

    shapes: tuple[tuple[int, ...], ...]
    is_intricate: bool


class _Choice(NamedTuple):
    """What to climb: the sum of one part's elements, those `at` an index."""

    part: int
    at: tuple[Any, ...]


# A few shapes for each model that was fitted. It spares a refit from tracing again.
_known: dict[Hashable, Outline] = {}


def outline(bound: BoundModel) -> Outline:
    # Merging rows changes the data's shapes, and nothing else here.
    shapes = tuple(map(np.shape, jax.tree.leaves(bound.data.arguments)))
    key = bound.structure.fingerprint, bound.coordinates, shapes

    def read(position: Any, data: Any) -> None:
        parts = mixture_parts(partial(bound.log_density, data=data), position)
        _known[key] = Outline(tuple(value.shape for value in parts.values), parts.is_intricate)

    if key not in _known:
        with tracing(bound.dtype):
            jax.eval_shape(read, np.zeros(bound.size, bound.dtype), bound.data)
    return _known[key]


def parts_program(bound: BoundModel) -> Program | None:
    """A weighted sum of the parts, and its gradient; `None` if there are no parts."""
    weights = [np.zeros(shape, bound.dtype) for shape in outline(bound).shapes]
    position = np.zeros(bound.size, bound.dtype)
    return bound.compile(_weighted, position, weights, bound.data, quick=True) if weights else None


def _weighted(bound: BoundModel, position: Any, weights: list[Any], data: Any) -> Any:
    def total(position: Any) -> Any:
        values = mixture_parts(partial(bound.log_density, data=data), position).values
        pairs = zip(weights, values, strict=True)
        return sum(jnp.sum(weight * jnp.where(weight == 0, 0, value)) for weight, value in pairs)

    return jax.value_and_grad(total)(position)


def part_peaks(
    bound: BoundModel,
    home: np.ndarray,
    sds: np.ndarray,
    prior: np.ndarray,
    random: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each part's peak, (size,), and how much narrower than `sds` it would make each coordinate.

    Coordinates that a part does not read stay at `home`. `prior` is (count, size) over the prior.
    """
    if (program := parts_program(bound)) is None:
        return
    shapes, work = outline(bound).shapes, bound.structure.work
    left = max(_CLIMBING_WORK / (work + _CALL_WORK), _FEWEST_GRADIENTS)
    reach = np.maximum(np.abs(prior - home).max(axis=0), 10 * sds)
    leash = reach * (_LEASH if np.isfinite(work) else 1)
    for choice in _choices(shapes, bound.num_rows, random):
        weights = [np.zeros(shape, bound.dtype) for shape in shapes]
        weights[choice.part][choice.at] = 1
        on_rows = any(_is_rows(length, bound.num_rows) for length in shapes[choice.part])
        steps = _MAX_STEPS_ON_ROWS if on_rows else _MAX_STEPS
        part = _Part(bound, program, weights, home, sds, leash)
        peak = part.peak((prior[:_STARTS_TRIED] - home) / sds, steps)
        if peak is not None:
            yield home + sds * peak, part.narrowing(peak)
        left -= part.gradients + _FOLLOWING_GRADIENTS * (peak is not None)
        if left <= 0:
            return


def _choices(
    shapes: tuple[tuple[int, ...], ...], num_rows: int | None, random: np.random.Generator
) -> list[_Choice]:
    """Whole parts first, then their slices along each axis, the fewer the sooner, then elements.

    Many rows are alike, so one stands for all.
    """
    ranked = []
    for part, shape in enumerate(shapes):
        long = [(axis, length) for axis, length in enumerate(shape) if length > 1]
        is_rows = {length: _is_rows(length, num_rows) for _, length in long}
        if len(long) < 2:
            ranked.append(((0, 0), _Choice(part, ())))
        for axis, length in long:
            for at in random.permutation(length)[: 1 if is_rows[length] else _MAX_COMPONENTS]:
                ranked.append(((1, length), _Choice(part, (*[slice(None)] * axis, at))))
        if len(long) > 1 and not any(is_rows.values()):
            size = math.prod(shape)
            for at in random.choice(size, min(size, _MAX_COMPONENTS), replace=False):
                ranked.append(((2, size), _Choice(part, np.unravel_index(at, shape))))
    return [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])]


def _is_rows(length: int, num_rows: int | None) -> bool:
    return length == num_rows and length > _FEW_ROWS


class _Part:
    """One weighted sum of parts, as a loss in steps of `sds` from `home`.

    Attributes:
        gradients: How many it has taken.
    """

    def __init__(
        self,
        bound: BoundModel,
        program: Program,
        weights: list[np.ndarray],
        home: np.ndarray,
        sds: np.ndarray,
        leash: np.ndarray,
    ) -> None:
        self._bound, self._program, self._weights = bound, program, weights
        self._home, self._sds, self._leash = home, sds, leash
        self.gradients, self._has_escaped = 0, False

    def _loss(self, step: np.ndarray) -> tuple[float, np.ndarray]:
        self._has_escaped |= bool((np.abs(self._sds * step) > self._leash).any())
        if not self._has_escaped:
            self.gradients += 1
            position = (self._home + self._sds * step).astype(self._bound.dtype)
            # A model that solves equations may raise where they have no solution.
            with suppress(JaxRuntimeError):
                value, gradient = self._program.numpy(position, self._weights, self._bound.data)
                return -float(value), -self._sds * gradient
        return np.inf, step

    def peak(self, spare_starts: np.ndarray, num_steps: int) -> np.ndarray | None:
        """The top, or the last place before the climb ran away; `None` if it did so at once."""
        starts = (evaluate(self._loss, step) for step in (np.zeros(len(self._sds)), *spare_starts))
        here = next((start for start in starts if start.is_finite), None)
        if here is None:
            return None
        peak = here.point
        for step, following in enumerate(islice(descend(self._loss, here), num_steps)):
            if self._has_escaped:
                self._has_escaped = False
                return peak if step else None
            gain, here, peak = here.loss - following.loss, following, following.point
            if gain < 1e-3 and here.gradient @ here.gradient < 0.1:
                break
        self._has_escaped = False
        return peak

    def narrowing(self, peak: np.ndarray) -> np.ndarray:
        step = np.finfo(self._bound.dtype).eps ** 0.4 * np.maximum(np.abs(peak), 1)
        curvature = (self._loss(peak + step)[1] - self._loss(peak - step)[1]) / (2 * step)
        return (1 + np.abs(np.nan_to_num(curvature, posinf=0, neginf=0))) ** -0.5
