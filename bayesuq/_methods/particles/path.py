"""The geometric path from a normalised reference, which can be sampled, to the posterior."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import JaxRuntimeError

from bayesuq._errors import UnsupportedModelError
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._runtime.blocks import map_blocks
from bayesuq._runtime.programs import Program

_WORK_PER_BLOCK, _LARGEST_BLOCK = 2e8, 1000
# A batch's intermediate values should stay in the processor's cache.
_VALUES_PER_BATCH = 20_000


class Particles(NamedTuple):
    """Positions (count, size), both log densities there (count,), and the path's gradient."""

    positions: np.ndarray
    log_reference: np.ndarray
    log_posterior: np.ndarray
    gradients: np.ndarray

    def log_density(self, power: float) -> np.ndarray:
        return (1 - power) * self.log_reference + power * self.log_posterior

    def where(self, chosen: np.ndarray, others: "Particles") -> "Particles":
        """These where `chosen` (count,) is true, and `others` elsewhere."""
        return Particles(*(np.where(chosen, a.T, b.T).T for a, b in zip(self, others, strict=True)))


@dataclass(frozen=True, eq=False)
class Path:
    """At a `power` from 0 to 1, the density is reference ** (1 - power) * posterior ** power.

    Attributes:
        reference: `None` stands for the prior of the sites in the model's layout.
    """

    bound: BoundModel
    reference: Mixture | None

    def at(self, positions: np.ndarray, power: float) -> Particles:
        """Where a density or gradient is undefined, the posterior's density is zero."""
        if self.reference is None:
            log_reference, log_posterior, gradients = _evaluate(self.bound, positions, power)
        else:
            _, log_posterior, gradients = _evaluate(self.bound, positions, 1)
            log_reference, pull = self.reference.value_and_grad(positions)
            gradients = power * gradients + (1 - power) * pull
        usable = np.isfinite(log_reference + log_posterior + gradients.sum(axis=1))
        return Particles(
            positions,
            np.where(usable, log_reference, 0),
            np.where(usable, log_posterior, -np.inf),
            np.where(usable[:, None], gradients, 0),
        )


def path_program(bound: BoundModel) -> Program:
    return bound.derived(_program)


def _block_size(bound: BoundModel) -> int:
    work = bound.structure.work if np.isfinite(bound.structure.work) else _WORK_PER_BLOCK / 50
    blocks = np.ceil(_LARGEST_BLOCK * max(work, data_size(bound)) / _WORK_PER_BLOCK)
    return int(np.ceil(_LARGEST_BLOCK / blocks))


def _program(bound: BoundModel) -> Program:
    size = _block_size(bound)
    # A solver's loop would run as long as its slowest member's, and a callback may not vectorise.
    is_plain = np.isfinite(bound.structure.work) and not bound.structure.has_callbacks
    most = _VALUES_PER_BATCH // data_size(bound) if is_plain else 1
    batch = max((count for count in range(2, 1 + min(most, size)) if size % count == 0), default=0)
    block, power = np.zeros((size, bound.size), bound.dtype), np.ones((), bound.dtype)
    return bound.compile(_tempered, block, power, bound.data, batch=batch or None)


def _tempered(bound: BoundModel, block: Any, power: Any, data: Any, *, batch: int | None) -> Any:
    def density(position: Any) -> tuple[Any, Any]:
        sites = bound.sites(position, data)
        prior = sum(sites[name].log_prob.sum() + sites[name].log_jacobian for name in bound.layout)
        total = sum(bound.add_up(sites))
        return (1 - power) * prior + power * total, (prior, total)

    def row(position: Any) -> Any:
        gradient, values = jax.grad(density, has_aux=True)(position)
        return jnp.hstack([*values, gradient])

    return jax.lax.map(row, block, batch_size=batch)


def _evaluate(bound: BoundModel, positions: np.ndarray, power: float) -> tuple[np.ndarray, ...]:
    program, fixed = path_program(bound), (np.asarray(power, bound.dtype), bound.data)

    def block(indices: np.ndarray) -> np.ndarray:
        return program.numpy(positions[indices].astype(bound.dtype), *fixed)

    try:
        table = map_blocks(block, len(positions), _block_size(bound)).astype(float)
    except JaxRuntimeError as error:
        raise UnsupportedModelError(
            "The model raised an error at one of the particles, which reach far into the prior. "
            f"Narrow the prior, or use nuts. The error: {str(error)[:200]}"
        ) from error
    return table[:, 0], table[:, 1], table[:, 2:]
