"""A mark on a value, for an analysis to find in the traced program.

It is a primitive of our own, so that no change in how JAX records its own marks can lose it.
"""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

TAG = "bayesuq_tag"

_tag = Primitive(TAG)
_tag.def_impl(lambda value, *, label: value)
_tag.def_abstract_eval(lambda value, *, label: value)
mlir.register_lowering(_tag, lambda _, value, *, label: [value])
batching.defvectorized(_tag)
ad.primitive_jvps[_tag] = lambda values, slopes, *, label: (tagged(values[0], label), *slopes)


def tagged(value: Any, label: str) -> Any:
    """The array itself, with `label` on it in any trace."""
    return _tag.bind(value, label=label)
