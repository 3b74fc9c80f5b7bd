"""A traced program as text that changes whenever what it computes does, large constants aside.

Lowering gives such a text too, but JAX keeps thousands of lowered programs, and refits would leak.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

# The functions that these hold are rules for derivatives; what they compute is in their jaxpr.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")


class _Opaque(Exception):
    """A parameter of an operation has no faithful text."""


def transcript(traced: Any) -> str:
    """Of what `jax.jit(...).trace(...)` returned. It holds `f32>` if any live value is float32."""
    try:
        return "\n".join(_lines(traced.jaxpr.jaxpr))
    except _Opaque:
        return traced.lower().as_text()


def _lines(jaxpr: Any) -> Iterator[str]:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> str:
        kind = f"<{atom.aval.str_short(short_dtypes=True)}>".replace("f32[", "f32>[")
        if isinstance(atom, core.Literal):
            return kind + ("" if np.ndim(atom.val) else repr(np.asarray(atom.val).item()))
        return f"{kind}%{numbers.setdefault(atom, len(numbers))}"

    live, equations = {id(atom) for atom in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            equations.append(equation)
    yield " ".join(name(atom) if id(atom) in live else "_" for atom in jaxpr.constvars)
    yield " ".join(map(name, jaxpr.invars))
    for equation in reversed(equations):
        operation = equation.primitive.name
        yield " ".join([operation, *map(name, equation.invars), *map(name, equation.outvars)])
        for key, value in sorted(equation.params.items()):
            is_rule = operation in _WITH_RULES and key != "call_jaxpr"
            yield f"{key}={'' if is_rule else _describe(value)}"
    yield "return " + " ".join(map(name, jaxpr.outvars))


def _describe(value: Any) -> str:
    if hasattr(value, "eqns"):
        return "{" + "\n".join(_lines(getattr(value, "jaxpr", value))) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe, value)) + ")"
    text = repr(value)
    hides = callable(value) or hasattr(value, "__array__") or " at 0x" in text or "..." in text
    if hides and not isinstance(value, np.generic | type | jax.sharding.Mesh):
        raise _Opaque
    return text


def constants(program: Any) -> Iterator[np.ndarray]:
    """Every array that a traced program closes over. Its lowered text omits the large ones."""
    found = list(getattr(program, "consts", ()))
    jaxpr = getattr(program, "jaxpr", program)
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    found += [atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val)]
    for value in found:
        is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
        yield np.asarray(jax.random.key_data(value) if is_key else value)
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if hasattr(inner, "eqns"):
                    yield from constants(inner)
