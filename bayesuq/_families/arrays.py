"""A distribution as arrays and a template, to carry it from one compiled program to another.

NumPyro's own flattening loses what a subclass does not declare, and treats a multinomial's totals
as constants, so this looks at what the object really holds.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform


@dataclass(frozen=True)
class _Slot:
    index: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FlatDistribution:
    """A distribution's traced arrays, and a copy of it with slots in their place."""

    arrays: list[Any]
    template: Any = field(metadata={"static": True})

    def rebuild(self) -> Distribution:
        """The distribution, in the precision of the program that is being traced."""
        arrays = [
            array.astype(float) if jnp.issubdtype(array.dtype, jnp.floating) else array
            for array in self.arrays
        ]
        return _replace(self.template, _Slot, lambda slot: arrays[slot.index])


def flatten(distribution: Distribution, *, constants: bool = False) -> FlatDistribution:
    """Separate a distribution from its traced arrays; with `constants`, from all its arrays."""
    slots: dict[int, _Slot] = {}
    arrays: list[Any] = []

    def take(array: Any) -> _Slot:
        if id(array) not in slots:
            slots[id(array)] = _Slot(len(arrays))
            arrays.append(array)
        return slots[id(array)]

    template = _replace(
        distribution,
        (jax.core.Tracer, jax.Array, np.ndarray) if constants else jax.core.Tracer,
        take,
    )
    return FlatDistribution(arrays, template)


def _replace(node: Any, wanted: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each `wanted` in `node`. Untouched constraints keep their identity."""
    if isinstance(node, wanted):
        return function(node)
    if isinstance(node, weakref.ref):  # a transform's memory of its inverse
        return None
    if type(node) in (list, tuple):
        return type(node)(_replace(item, wanted, function) for item in node)
    if type(node) is dict:
        return {name: _replace(item, wanted, function) for name, item in node.items()}
    if not isinstance(node, Distribution | Transform | Constraint):
        return node
    fields = _replace(vars(node), wanted, function)
    if isinstance(node, Constraint) and all(fields[name] is v for name, v in vars(node).items()):
        return node
    twin = copy.copy(node)
    vars(twin).update(fields)
    return twin
