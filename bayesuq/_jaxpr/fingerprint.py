"""A hash of a traced program that changes whenever what it computes does.

Lowering gives a text to hash too, but JAX keeps thousands of those, and refits would leak.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from bayesuq._runtime.code_hash import as_numpy, code_in, digest

# The functions that these hold are rules for derivatives; what they compute is in their jaxpr.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_LIBRARY_RULE = re.compile(r" at .*[\\/](jax|numpyro)[\\/](?!.*(custom_derivatives|api_util))")
# These take their rules through the same wrapper as a user's `defjvps`.
_LIBRARY_FUNCTION = re.compile(r"(relu6?|_?logit) at .*[\\/]jax[\\/]_src[\\/]")
_OWN_RULE = "own rule"


class Fingerprint(NamedTuple):
    """The hash, and what else the program's text shows.

    Attributes:
        uses_float32: Whether any live value is float32.
        has_callbacks: Whether it calls Python. If not, the hash is the same in every process.
    """

    text: str
    uses_float32: bool
    has_callbacks: bool


def fingerprint(traced: Any, source: Any, objects: Any = None) -> Fingerprint:
    """Of what `jax.jit(...).trace(...)` returned.

    Args:
        traced: The traced program.
        source: The Python that was traced. It counts if the program has the user's own rule for a
            derivative, which is only traced when it is needed.
        objects: Such as distributions. They count if they hold the user's code, since other
            programs will call other methods of theirs.
    """
    text = transcript(traced)
    total = hashlib.sha256(text.encode())
    for constant in constants(traced.jaxpr):
        total.update(constant.tobytes())
    if _OWN_RULE in text:
        total.update(digest(source).text.encode())
    total.update(str(code_in(objects)).encode())
    return Fingerprint(total.hexdigest(), "f32>" in text, "\ncallback=" in text)


def transcript(traced: Any) -> str:
    """A traced program as text, large constants aside."""
    return "\n".join(_lines(traced.jaxpr.jaxpr))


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
        if operation in _WITH_RULES:
            yield _describe(equation.params["call_jaxpr"]) + _describe_rule(equation.params)
            continue
        for key, value in sorted(equation.params.items()):
            # Compiled code goes on calling the very objects that it was compiled with.
            is_live = key == "callback"
            yield f"{key}={digest(value, identities=True).text if is_live else _describe(value)}"
    yield "return " + " ".join(map(name, jaxpr.outvars))


def _describe_rule(parameters: dict[str, Any]) -> str:
    function = getattr(parameters["call_jaxpr"], "jaxpr", parameters["call_jaxpr"])
    rule = parameters.get("jvp_jaxpr_fun") or parameters["bwd"]
    of_function, of_rule = (str(part.debug_info.func_src_info) for part in (function, rule))
    is_shared = _LIBRARY_FUNCTION.match(of_function) and "custom_derivatives" in of_rule
    return of_rule.split()[0] if is_shared or _LIBRARY_RULE.search(of_rule) else _OWN_RULE


def _describe(value: Any) -> str:
    if hasattr(value, "eqns"):
        return "{" + "\n".join(_lines(getattr(value, "jaxpr", value))) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe, value)) + ")"
    text = repr(value)
    hides = callable(value) or hasattr(value, "__array__") or " at 0x" in text or "..." in text
    if hides and not isinstance(value, np.generic | type | jax.sharding.Mesh):
        return digest(value).text
    return text


def constants(program: Any) -> Iterator[np.ndarray]:
    """Every array that a traced program closes over. Its lowered text omits the large ones."""
    found = list(getattr(program, "consts", ()))
    jaxpr = getattr(program, "jaxpr", program)
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    found += [atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val)]
    yield from map(as_numpy, found)
    for equation in jaxpr.eqns:
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple) else (parameter,):
                if hasattr(inner, "eqns"):
                    yield from constants(inner)
