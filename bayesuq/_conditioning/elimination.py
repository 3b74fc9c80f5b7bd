"""Summing over discrete elements that are independent or form a chain, and drawing them.

The model is run once for each *assignment*: a value of the `joint` sites, which are enumerated
whole, and one value for all elements of the `local` sites, or in a chain one for the even elements
and one for the odd. No term of the density reads elements that an assignment cannot set freely, so
these few runs hold every value that each term can take.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp


class Discrete(NamedTuple):
    """A discrete latent site, whose elements take `num_values` values from `least`."""

    name: str
    shape: tuple[int, ...]
    least: int
    num_values: int
    scanned: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arranged(self, flat: Any) -> Any:
        """Elements in their order of numbering, as the site holds them. Time runs fastest."""
        return flat.reshape(self.shape[::-1]).T if self.scanned else flat.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Elimination:
    """How to sum a model's discrete sites out.

    Attributes:
        joint: Sites of which every combination of values is tried.
        local: Sites of one shape. Their elements at one index form a *unit*.
        is_chain: Whether a term may read two neighbouring units.
        units: For each site whose density reads them, the last unit that each of its terms reads.
            A term that reads none is given to the first. `None` if its first axis is the units'.
    """

    joint: tuple[Discrete, ...]
    local: tuple[Discrete, ...]
    is_chain: bool
    units: Mapping[str, np.ndarray | None]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the grid of assignments."""
        joint = math.prod(site.num_values**site.size for site in self.joint)
        local = math.prod(site.num_values for site in self.local)
        return (joint, local, local) if self.is_chain else (joint, local)

    @property
    def num_units(self) -> int:
        return self.local[0].size if self.local else 1

    def assignment(self, index: Any, num_units: int) -> dict[str, Any]:
        """The sites' values in the assignment with this flat index."""
        joint, *local = jnp.unravel_index(index, self.shape)
        if not self.is_chain:  # Nothing then depends on a row's place, so rows can be resampled.
            return self._values(joint, jnp.full(num_units, local[0]))
        return self._values(joint, jnp.where(np.arange(num_units) % 2, local[1], local[0]))

    def _values(self, joint: Any, local: Any) -> dict[str, Any]:
        values = {}
        for site in self.joint:
            digits = joint // site.num_values ** np.arange(site.size) % site.num_values
            values[site.name] = site.least + digits.reshape(site.shape)
            joint = joint // site.num_values**site.size
        for site in self.local:
            # In a minibatch there are fewer units than the site had.
            sized = site if len(local) == site.size else site._replace(shape=(-1, *site.shape[1:]))
            values[site.name] = site.least + sized.arranged(local % site.num_values)
            local = local // site.num_values
        return values

    def table(self, log_probs: Mapping[str, Any], num_units: int) -> jax.Array:
        """Each unit's terms added up, (units, *shape), from each site's (assignments, ...)."""
        total = jnp.zeros(())
        for name, units in self.units.items():
            terms = jnp.moveaxis(log_probs[name], 0, -1)
            if units is None:
                total += terms.sum(axis=range(1, terms.ndim - 1))
            else:
                total += jax.ops.segment_sum(
                    terms.reshape(units.size, -1), units.ravel(), num_units
                )
        return total.reshape(num_units, *self.shape)

    def log_total(self, table: jax.Array) -> jax.Array:
        """The log of the sum over all discrete values."""
        return logsumexp(self._forward(table)[0])

    def log_gains(self, table: jax.Array) -> jax.Array:
        """(units,) what each unit of a chain adds to the log total of those before it."""
        return jnp.diff(logsumexp(self._forward(table)[1], axis=(1, 2)), prepend=0.0)

    def draw(self, table: jax.Array, key: Any) -> dict[str, Any]:
        """Values of the discrete sites, in proportion to the density."""
        totals, filtered = self._forward(table)
        noise = jax.random.gumbel(key, (totals.size + filtered[:, 0].size,))
        joint = jnp.argmax(totals + noise[: totals.size])
        scores = filtered[:, joint] + noise[totals.size :].reshape(len(table), -1)
        if not self.is_chain:
            return self._values(joint, jnp.argmax(scores, axis=-1))

        def back(later: Any, unit: Any) -> Any:
            own = jnp.argmax(unit[0] + unit[1][:, later])
            return own, own

        last, steps = jnp.argmax(scores[-1]), _transitions(table)[1:, joint]
        earlier = jax.lax.scan(back, last, (scores[:-1], steps), reverse=True)[1]
        return self._values(joint, jnp.append(earlier, last))

    def _forward(self, table: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each joint value its log total, and each unit's log weights given those before it."""
        if not self.is_chain:
            return _log_sum(table, -1).sum(axis=0), table

        def step(before: Any, transition: Any) -> Any:
            now = _log_sum(before[..., None] + transition, -2)
            return now, now

        steps = _transitions(table)
        last, later = jax.lax.scan(step, steps[0, :, 0], steps[1:])
        return _log_sum(last, -1), jnp.concatenate([steps[:1, :, 0], later])


def _transitions(table: jax.Array) -> jax.Array:
    """From axes for the even and the odd units' values to axes for the last unit's and its own."""
    is_odd = (np.arange(len(table)) % 2 == 1).reshape(-1, 1, 1, 1)
    return jnp.where(is_odd, table, table.swapaxes(-1, -2))


def _log_sum(values: jax.Array, axis: int) -> jax.Array:
    """`logsumexp`, whose gradient would be NaN for a state that cannot be reached."""
    possible = values.max(axis, keepdims=True) != -np.inf
    total = logsumexp(jnp.where(possible, values, 0), axis)
    return jnp.where(possible.squeeze(axis), total, -np.inf)
