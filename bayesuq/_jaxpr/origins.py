"""What each output of a traced model depends on, and what the model does on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend import core

from bayesuq._jaxpr.operations import CALLS, scan_carry


class Origin(NamedTuple):
    """Something that a value was computed from."""

    kind: str
    name: str = ""


Origins = frozenset[Origin]
NETWORK = Origin("network")
_HIDDEN = Origin("hidden units")
_ACTIVATIONS = {"tanh", "logistic", "max", "erf", "erfc", "log1p", "expm1", "select_n", "sin"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
# The steps of an ODE solver or a root finder look like layers.
_SOLVERS = ("while", "custom_vjp_call")
_MIN_HIDDEN_UNITS = 3


def names(origins: Origins, kind: str) -> frozenset[str]:
    return frozenset(origin.name for origin in origins if origin.kind == kind)


def called(equation: Any) -> Any:
    """The program that an equation merely calls on its operands, or `None`."""
    if equation.primitive.name not in CALLS:
        return None
    body = equation.params.get("call_jaxpr", equation.params.get("jaxpr"))
    matches = len(getattr(body, "jaxpr", body).invars) == len(equation.invars)
    return body if matches else None


@dataclass
class Dataflow:
    """Carries origins through a jaxpr. Every output of a `while` depends on all of its inputs.

    `numpyro.ops.provenance` gives the dependence alone; this also sees the operations.

    Attributes:
        closed_over_data: Whether the model's data, if any, are constants rather than arguments.
        indexes: Whether anything is looked up by an array of indices.
        convolves: Whether it holds a convolution.
        index_arguments: The arguments from which such indices are computed.
        nan_tested: The arguments in which the model looks for NaN.
    """

    closed_over_data: bool = False
    indexes: bool = False
    convolves: bool = False
    index_arguments: set[str] = field(default_factory=set)
    nan_tested: set[str] = field(default_factory=set)

    def through(self, jaxpr: Any, inputs: Sequence[Origins]) -> list[Origins]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Origins:
            return frozenset() if isinstance(atom, core.Literal) else known.get(atom, frozenset())

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            outputs = self._apply(equation, operands)
            if equation.primitive.name in _SOLVERS:
                made = {_HIDDEN, NETWORK}.difference(*operands)
                outputs = [found - made for found in outputs]
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[Origins]) -> list[Origins]:
        operation = equation.primitive.name
        if (body := called(equation)) is not None:
            return self.through(getattr(body, "jaxpr", body), inputs)
        if operation == "scan":
            return self._scan(equation, inputs)
        merged: Origins = frozenset().union(*inputs)
        for body in core.jaxprs_in_params(equation.params):
            merged = merged.union(*self.through(body, [merged] * len(body.invars)))
        self._note(equation, inputs)
        if operation == "name":
            merged |= {Origin("tag", equation.params["name"])}
        return [self._follow_layers(equation, inputs, merged)] * len(equation.outvars)

    def _scan(self, equation: Any, inputs: list[Origins]) -> list[Origins]:
        body, carry = equation.params["jaxpr"], scan_carry(equation)
        while True:
            outputs = self.through(getattr(body, "jaxpr", body), inputs)
            carried = [old | new for old, new in zip(inputs[carry], outputs, strict=False)]
            if carried == inputs[carry]:
                return carried + outputs[len(carried) :]
            inputs = [*inputs[: carry.start], *carried, *inputs[carry.stop :]]

    def _note(self, equation: Any, inputs: list[Origins]) -> None:
        operation = equation.primitive.name
        self.convolves |= operation == "conv_general_dilated"
        if operation in ("gather", "dynamic_slice"):
            self.indexes = True
            self.index_arguments |= names(frozenset().union(*inputs[1:]), "argument")
        is_nan_test = operation == "ne" and equation.invars[0] is equation.invars[1]
        if (is_nan_test or operation == "is_finite") and not names(inputs[0], "latent"):
            self.nan_tested |= names(inputs[0], "argument")

    def _follow_layers(self, equation: Any, inputs: list[Origins], merged: Origins) -> Origins:
        """A network multiplies weights with an activation of both data and other weights."""
        operation = equation.primitive.name
        if operation in _ACTIVATIONS:
            # A `where` bends its input only if its condition is computed from that input.
            bent = inputs[0] if operation == "select_n" else merged
            if names(bent, "latent") and (self.closed_over_data or names(bent, "argument")):
                return merged | {_HIDDEN}
        elif operation == "cholesky":
            return merged - {_HIDDEN}
        elif operation in _PRODUCTS:
            for units, weights in ((0, 1), (1, 0)):
                is_layer = _HIDDEN in inputs[units] and names(inputs[weights], "latent")
                if is_layer and equation.invars[weights].aval.size >= _MIN_HIDDEN_UNITS:
                    return merged | {NETWORK}
        return merged
