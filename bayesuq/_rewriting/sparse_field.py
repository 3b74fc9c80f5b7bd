"""`LatentField` for crossed factors, long seasons and other fields that fit no fixed structure."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bayesuq._conditioning.field_terms import terms_of
from bayesuq._conditioning.precision import Sparsity
from bayesuq._conditioning.probes import Probes, curvatures
from bayesuq._conditioning.sparse import Pattern, second_derivatives
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._rewriting.integrated import WithoutEffects
from bayesuq._rewriting.latent_field import LatentField
from bayesuq._runtime.programs import Program


@dataclass(frozen=True)
class SparseField(LatentField):
    """`program` gives the derivatives, which the host solves with, and `heights` the densities."""

    pattern: Pattern
    probes: Probes | None
    heights: Program

    @classmethod
    def with_pattern(
        cls,
        bound: BoundModel,
        pattern: Pattern,
        probes: Probes | None,
        num_draws: int,
        is_quadratic: bool,
    ) -> "SparseField":
        position, size = np.zeros(bound.size), pattern.size
        examples = position, np.zeros(size), (probes or pattern).directions, bound.data
        program = bound.compile(
            _derivatives, *examples, sites=pattern.sites, is_probed=bool(probes)
        )
        heights = bound.compile(_heights, position, np.zeros((num_draws + 1, size)), bound.data)
        return cls(bound, program, (num_draws, size), is_quadratic, pattern, probes, heights)

    def step(self, position: Any, effects: Any, noise: Any, damping: float) -> tuple[Any, ...]:
        data, pattern, probes = self.bound.data, self.pattern, self.probes
        height, gradient, derivatives = self.program.numpy(
            position, effects, (probes or pattern).directions, data
        )
        entries = probes.entries @ derivatives.ravel() if probes else pattern.entries(derivatives)
        if (factor := pattern.factorise(entries, damping)) is None:
            return np.array([height, np.nan]), np.nan, np.nan, effects, None
        move = factor.solve(gradient)
        ends = effects + move + np.vstack([0 * move, factor.correlate(noise)])
        values, positions = self.heights.numpy(position, ends, data)
        return (
            np.append(height, values),
            gradient @ move,
            factor.half_log_determinant,
            ends[0],
            positions[1:],
        )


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


def _heights(bound: BoundModel, position: Any, ends: Any, data: Batch) -> tuple[Any, Any]:
    given, field = _given(bound, position, data)
    return jax.vmap(
        lambda at: (given.log_density(field.unpack(at)), given.position(field.unpack(at)))
    )(ends)
