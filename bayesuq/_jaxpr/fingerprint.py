"""A hash of a traced program that changes whenever what it computes does.

Lowering gives a text to hash too, but JAX keeps thousands of those, and refits would leak.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesuq._jaxpr.graph import Graph, Step, Value, read_graph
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


def fingerprint(graph: Graph, source: Any, objects: Any = None) -> Fingerprint:
    """Of a traced program.

    Args:
        graph: The program.
        source: The Python that was traced. It counts if the program has the user's own rule for a
            derivative, which is only traced when it is needed.
        objects: Such as distributions. They count if they hold the user's code, since other
            programs will call other methods of theirs.
    """
    text = "\n".join(_lines(graph))
    total = hashlib.sha256(text.encode())
    for value in dict.fromkeys(graph.constants()):
        total.update(as_numpy(value.constant).tobytes() if value.shape else b"")
    if _OWN_RULE in text:
        total.update(digest(source).text.encode())
    total.update(str(code_in(objects)).encode())
    return Fingerprint(total.hexdigest(), "f32>" in text, "\ncallback=" in text)


def _lines(graph: Graph) -> Iterator[str]:
    """The program as text, apart from its constant arrays."""
    numbers: dict[Value, int] = {}

    def name(value: Value) -> str:
        kind = f"<{value.aval.str_short(short_dtypes=True)}>".replace("f32[", "f32>[")
        if value.constant is not None and not value.shape:
            return kind + repr(as_numpy(value.constant).tolist())
        return f"{kind}%{numbers.setdefault(value, len(numbers))}"

    yield " ".join(map(name, graph.inputs))
    for step in graph.steps:
        operation = step.equation.primitive.name
        yield " ".join([operation, *map(name, step.operands), *map(name, step.results)])
        for body in step.bodies:
            yield from ("{", *_lines(body), "}")
        yield from _parameters(step)
    yield "return " + " ".join(map(name, graph.outputs))


def _parameters(step: Step) -> Iterator[str]:
    if step.equation.primitive.name in _WITH_RULES:
        yield _describe_rule(step.params)
    elif step.high_level_name:
        yield _OWN_RULE if step.high_level_name.startswith("Custom") else step.high_level_name
    else:
        for key, value in sorted(step.params.items()):
            if step.bodies and (key == "branches" or hasattr(value, "eqns")):
                continue
            # Compiled code goes on calling the very objects that it was compiled with.
            is_live = key == "callback"
            yield f"{key}={digest(value, identities=True).text if is_live else _describe(value)}"


def _describe_rule(parameters: dict[str, Any]) -> str:
    function = getattr(parameters["call_jaxpr"], "jaxpr", parameters["call_jaxpr"])
    rule = parameters.get("jvp_jaxpr_fun") or parameters["bwd"]
    of_function, of_rule = (str(part.debug_info.func_src_info) for part in (function, rule))
    is_shared = _LIBRARY_FUNCTION.match(of_function) and "custom_derivatives" in of_rule
    return of_rule.split()[0] if is_shared or _LIBRARY_RULE.search(of_rule) else _OWN_RULE


def _describe(value: Any) -> str:
    if hasattr(value, "eqns"):
        return "{" + "\n".join(_lines(read_graph(value))) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe, value)) + ")"
    text = repr(value)
    hides = callable(value) or hasattr(value, "__array__") or " at 0x" in text or "..." in text
    if hides and not isinstance(value, np.generic | type | jax.sharding.Mesh):
        return digest(value).text
    return text
