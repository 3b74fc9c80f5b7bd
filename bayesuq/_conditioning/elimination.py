"""Summing over discrete elements that are independent or form a chain, and drawing them.

The model is run once for each *assignment*: a value of the `joint` sites, which are enumerated
whole, and one value for all units of the `local` sites; in a chain, a few values that the units
take in turn. No term of the density reads elements that an assignment cannot set freely, so these
few runs hold every value that each term can take.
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
    """A discrete latent site, whose elements take `num_values` values from `least`.

    `width` of its elements belong to one unit: one, or all in an entry of its first axis.
    """

    name: str
    shape: tuple[int, ...]
    least: int
    num_values: int
    scanned: bool
    width: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arranged(self, flat: Any) -> Any:
        """Elements in their order of numbering, as the site holds them. Time runs fastest."""
        is_turned = self.scanned and self.width == 1
        return flat.reshape(self.shape[::-1]).T if is_turned else flat.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Elimination:
    """How to sum a model's discrete sites out.

    Attributes:
        joint: Sites of which every combination of values is tried.
        local: Sites whose elements at one index form a *unit*.
        order: How many units back a term may read.
        units: For each site whose density reads them, the last unit that each of its terms reads.
            A term that reads none is given to the first. `None` if its first axis is the units'.
    """

    joint: tuple[Discrete, ...]
    local: tuple[Discrete, ...]
    order: int
    units: Mapping[str, np.ndarray | None]

    @property
    def is_chain(self) -> bool:
        return self.order > 0

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the grid of assignments."""
        joint = math.prod(site.num_values**site.size for site in self.joint)
        local = math.prod(site.num_values**site.width for site in self.local)
        return (joint, *[local] * (self.order + 1))

    @property
    def num_units(self) -> int:
        return self.local[0].size // self.local[0].width if self.local else 1

    def assignment(self, index: Any, num_units: int) -> dict[str, Any]:
        """The sites' values in the assignment with this flat index."""
        joint, *local = jnp.unravel_index(index, self.shape)
        if not self.is_chain:  # Nothing then depends on a row's place, so rows can be resampled.
            return self._values(joint, jnp.full(num_units, local[0]))
        return self._values(joint, jnp.stack(local)[np.arange(num_units) % len(local)])

    def _values(self, joint: Any, local: Any) -> dict[str, Any]:
        values = {}
        for site in self.joint:
            digits = joint // site.num_values ** np.arange(site.size) % site.num_values
            values[site.name] = site.least + digits.reshape(site.shape)
            joint = joint // site.num_values**site.size
        for site in self.local:
            # In a minibatch there are fewer units than the site had.
            digits = local[:, None] // site.num_values ** np.arange(site.width) % site.num_values
            sized = site if digits.size == site.size else site._replace(shape=(-1, *site.shape[1:]))
            values[site.name] = site.least + sized.arranged(digits)
            local = local // site.num_values**site.width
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

    def log_gains(self, table: jax.Array, rest: jax.Array) -> jax.Array:
        """(units,) what the terms that `rest` lacks add to a chain's log total, unit by unit.

        The others need not add up to one over a unit's values: a mask gives each value a one.
        """
        filtered, steps = self._forward(table)[1], _transitions(rest)
        before = jnp.concatenate([_start(steps)[None], filtered[:-1]])
        without = jax.vmap(_advance)(before, steps)
        return logsumexp(filtered, axis=(1, 2)) - logsumexp(without, axis=(1, 2))

    def draw(self, table: jax.Array, key: Any) -> dict[str, Any]:
        """Values of the discrete sites, in proportion to the density."""
        totals, filtered = self._forward(table)
        noise = jax.random.gumbel(key, (totals.size + filtered[:, 0].size,))
        joint = jnp.argmax(totals + noise[: totals.size])
        scores = filtered[:, joint] + noise[totals.size :].reshape(len(table), -1)
        if not self.is_chain:
            return self._values(joint, jnp.argmax(scores, axis=-1))

        num_values, num_states = table.shape[-1], scores.shape[-1]

        def back(later: Any, unit: Any) -> Any:
            states = (np.arange(num_values) * num_states + later) // num_values
            own = states[jnp.argmax(unit[0][states] + unit[1][:, later])]
            return own, own

        last, steps = jnp.argmax(scores[-1]), _transitions(table)[1:, joint]
        earlier = jax.lax.scan(back, last, (scores[:-1], steps), reverse=True)[1]
        return self._values(joint, jnp.append(earlier, last) % num_values)

    def _forward(self, table: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each joint value its log total, and each unit's log weights given those before it.

        In a chain those are of its *state*: its own value and those that the next unit reads.
        """
        if not self.is_chain:
            return _log_sum(table, -1).sum(axis=0), table

        def step(before: Any, transition: Any) -> Any:
            return (_advance(before, transition),) * 2

        steps = _transitions(table)
        last, filtered = jax.lax.scan(step, _start(steps), steps)
        return _log_sum(last, -1), filtered


def _start(steps: jax.Array) -> jax.Array:
    """No term reads a unit before the first, so those keep their least value."""
    return jnp.full_like(steps[0, :, 0], -np.inf).at[:, 0].set(0)


def _advance(before: jax.Array, transition: jax.Array) -> jax.Array:
    """From the log weights of one unit's states, (joint, states), to the next one's."""
    ahead = jnp.repeat(before, transition.shape[-2], axis=-1).reshape(transition.shape)
    return _log_sum(ahead + transition, -2)


def _transitions(table: jax.Array) -> jax.Array:
    """(units, joint, values, states): by the oldest value that a unit reads, and by its state."""
    period = table.ndim - 2
    phases = (np.arange(len(table)) % period).reshape(-1, *[1] * (table.ndim - 1))
    turned = table
    for phase in range(period - 1):
        axes = np.roll(np.arange(2, table.ndim), -phase - 1)
        turned = jnp.where(phases == phase, table.transpose(0, 1, *axes), turned)
    return turned.reshape(*table.shape[:3], -1)


def _log_sum(values: jax.Array, axis: int) -> jax.Array:
    """`logsumexp`, whose gradient would be NaN for a state that cannot be reached."""
    possible = values.max(axis, keepdims=True) != -np.inf
    total = logsumexp(jnp.where(possible, values, 0), axis)
    return jnp.where(possible.squeeze(axis), total, -np.inf)
