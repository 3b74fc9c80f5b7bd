"""`LatentField` for crossed factors, long seasons, maps and other fields of no fixed structure."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from bayesuq._conditioning.colouring import BATCH, Colouring
from bayesuq._conditioning.field_terms import terms_of
from bayesuq._conditioning.precision import Sparsity
from bayesuq._conditioning.probes import Probes, curvatures
from bayesuq._conditioning.sparse import Pattern, SparseFactor, second_derivatives
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._rewriting.integrated import WithoutEffects
from bayesuq._rewriting.latent_field import LatentField
from bayesuq._runtime.programs import Program

# From the hyperparameters, the effects and a damping: the density, its gradient, and a factor.
Derive = Callable[[Any, Any, float], tuple[Any, Any, SparseFactor | None]]


@dataclass(frozen=True)
class SparseField(LatentField):
    """The host solves with what `derive` gives, and `program` gives the densities of the draws."""

    derive: Derive

    @classmethod
    def with_pattern(
        cls,
        bound: BoundModel,
        pattern: Pattern,
        probes: Probes | None,
        num_draws: int,
        is_quadratic: bool,
    ) -> Self:
        directions = (probes or pattern).directions
        examples = np.zeros(bound.size), np.zeros(pattern.size), directions, bound.data
        program = bound.compile(
            _derivatives, *examples, sites=pattern.sites, is_probed=bool(probes)
        )

        def derive(position: Any, effects: Any, damping: float) -> Any:
            height, gradient, bends = program.numpy(position, effects, directions, bound.data)
            entries = probes.entries @ bends.ravel() if probes else pattern.entries(bends)
            return height, gradient, pattern.factorise(entries, damping)

        shape = num_draws, pattern.size
        return cls(bound, _compile_heights(bound, shape), shape, is_quadratic, derive)

    @classmethod
    def by_colouring(
        cls, bound: BoundModel, field: Sparsity, num_draws: int, is_quadratic: bool
    ) -> Self | None:
        """Where terms read too much of the field for a `Pattern`; `None` if it is not sparse."""
        random, shape = np.random.default_rng(0), (num_draws, field.size)
        point = random.uniform(-0.3, 0.3, bound.size), random.uniform(-1e-3, 1e-3, field.size)
        program = bound.compile(_products, *point, np.zeros((BATCH, field.size)), bound.data)
        heights = _compile_heights(bound, shape)

        def times(position: Any, effects: Any, directions: np.ndarray) -> tuple[Any, Any, Any]:
            padded = np.pad(directions, [(0, -len(directions) % BATCH), (0, 0)])
            batches = padded.reshape(-1, BATCH, field.size)
            found = [program.numpy(position, effects, batch, bound.data) for batch in batches]
            height, gradient, _ = found[0]
            return height, gradient, np.vstack([each[2] for each in found])[: len(directions)]

        sizes = [math.prod(shape) for _, shape in field.shared]
        if (colouring := Colouring.of(lambda rows: times(*point, rows)[2], sizes)) is None:
            return None

        def derive(position: Any, effects: Any, damping: float) -> Any:
            height, gradient, products = times(position, effects, colouring.pattern.directions)
            return height, gradient, colouring.factorise(products, damping)

        return cls(bound, heights, shape, is_quadratic, derive)

    def step(self, position: Any, effects: Any, noise: Any, damping: float) -> tuple[Any, ...]:
        height, gradient, factor = self.derive(position, effects, damping)
        if factor is None:
            return np.array([height, np.nan]), np.nan, np.nan, effects, None
        move, drawn = factor.solve(gradient), factor.correlate(noise)
        if self.tilt is not None:
            drawn += factor.solve(self.tilt[_places(self.bound)])
        ends = effects + move + np.vstack([0 * move, drawn])
        values, positions = self.program.numpy(position, ends, self.bound.data)
        return (
            np.append(height, values),
            gradient @ move,
            factor.half_log_determinant,
            ends[0],
            positions[1:],
        )


def _places(bound: BoundModel) -> np.ndarray:
    """Where the effects lie in a position of the whole model."""
    coordinates = bound.coordinates
    assert isinstance(coordinates, WithoutEffects)
    blocks = [coordinates.inner.layout[name] for name in coordinates.solver.unknown]
    return np.concatenate([np.arange(block.start, block.stop) for block in blocks])


def _compile_heights(bound: BoundModel, noise_shape: tuple[int, int]) -> Program:
    ends = np.zeros((noise_shape[0] + 1, noise_shape[1]))
    return bound.compile(_heights, np.zeros(bound.size), ends, bound.data)


def _given(bound: BoundModel, position: Any, data: Batch) -> tuple[Any, Sparsity]:
    coordinates = bound.coordinates
    assert isinstance(coordinates, WithoutEffects)
    return coordinates.given(bound.source.function, position, data), coordinates.solver.sparsity


def _derivatives(
    bound: BoundModel,
    position: Any,
    effects: Any,
    directions: Any,
    data: Batch,
    *,
    sites: tuple[str, ...],
    is_probed: bool,
) -> tuple[Any, ...]:
    given, field = _given(bound, position, data)
    height, gradient = jax.value_and_grad(lambda at: given.log_density(field.unpack(at)))(effects)
    derive = curvatures if is_probed else second_derivatives
    return height, gradient, derive(terms_of(given, field, sites), sites, effects, directions)


def _products(
    bound: BoundModel, position: Any, effects: Any, directions: Any, data: Batch
) -> tuple[Any, ...]:
    given, field = _given(bound, position, data)
    both = jax.value_and_grad(lambda at: given.log_density(field.unpack(at)))
    (height, gradient), times = jax.linearize(both, effects)
    return height, gradient, jax.vmap(lambda each: times(each)[1])(directions)


def _heights(bound: BoundModel, position: Any, ends: Any, data: Batch) -> tuple[Any, Any]:
    given, field = _given(bound, position, data)
    return jax.vmap(
        lambda at: (given.log_density(field.unpack(at)), given.position(field.unpack(at)))
    )(ends)
