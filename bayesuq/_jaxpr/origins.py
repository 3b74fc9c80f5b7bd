"""What each output of a traced model is computed from, and what the model does on the way."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bayesuq._jaxpr.graph import Step, Value
from bayesuq._jaxpr.primitives import rule_of
from bayesuq._jaxpr.tags import TAG
from bayesuq._jaxpr.walk import Domain


class Origin(NamedTuple):
    """Something that a value was computed from."""

    kind: str
    name: str = ""


Origins = frozenset[Origin]


class Lookup(NamedTuple):
    """An array of this `shape` is indexed along axes of these `lengths`, at `size` places."""

    array: Origins
    indices: Origins
    shape: tuple[int, ...]
    lengths: tuple[int, ...]
    size: int


NETWORK = Origin("network")
_HIDDEN = Origin("hidden units")
_MIN_HIDDEN_UNITS = 3
_KEEP_COUNTING = ("broadcast_in_dim", "convert_element_type", "reshape")


def names(origins: Origins, kind: str) -> frozenset[str]:
    return frozenset(origin.name for origin in origins if origin.kind == kind)


@dataclass
class Dataflow(Domain[Origins]):
    """Carries origins through a program, and notes the operations that it meets.

    Attributes:
        closed_over_data: Whether the model's data, if any, are constants rather than arguments.
        indexes: Whether anything is looked up by an array of indices.
        convolves: Whether it holds a convolution.
        index_arguments: The arguments from which such indices are computed.
        lookups: Each look-up by an array of indices in values that are computed from latents.
        factorised: The arguments that reach a matrix which is factorised, as a kernel is.
        nan_tested: The arguments in which the model looks for NaN.
        self_compared: The arguments whose entries are tested for being equal to each other.
        one_hots: The arguments that are compared with 0, 1, ..., each with how many those are.
    """

    closed_over_data: bool = False
    indexes: bool = False
    convolves: bool = False
    index_arguments: set[str] = field(default_factory=set)
    lookups: set[Lookup] = field(default_factory=set)
    factorised: set[str] = field(default_factory=set)
    nan_tested: set[str] = field(default_factory=set)
    self_compared: set[str] = field(default_factory=set)
    one_hots: dict[str, int] = field(default_factory=dict)
    _counters: set[Value] = field(default_factory=set, repr=False)

    def constant(self, value: Value) -> Origins:
        return frozenset()

    def join(self, first: Origins, second: Origins) -> Origins:
        return first | second

    def step(self, step: Step, operands: list[Origins]) -> list[Origins]:
        results = super().step(step, operands)
        if step.name != "while" and not step.has_reverse_rule:
            return results
        # The steps of an ODE solver or a root finder look like layers.
        made = {_HIDDEN, NETWORK}.difference(*operands)
        return [origins - made for origins in results]

    def apply(self, step: Step, operands: list[Origins]) -> list[Origins]:
        merged: Origins = frozenset().union(*operands)
        for body in step.bodies:
            merged = merged.union(*self.through(body, [merged] * len(body.inputs)))
        self._note(step, operands)
        if step.name == TAG:
            merged |= {Origin("tag", step.params["label"])}
        return [self._follow_layers(step, operands, merged)] * len(step.results)

    def _note(self, step: Step, operands: list[Origins]) -> None:
        self.convolves |= step.name == "conv_general_dilated"
        if rule_of(step).kind == "lookup":
            self.indexes = True
            self.index_arguments |= names(frozenset().union(*operands[1:]), "argument")
        counters = [value for value in step.operands if value in self._counters]
        if step.name == "iota" or (counters and step.name in _KEEP_COUNTING):
            self._counters.update(step.results)
        elif step.name == "eq" and counters and not any(names(each, "latent") for each in operands):
            for name in names(operands[0] | operands[1], "argument"):
                self.one_hots[name] = max(counters[0].shape, default=1)
        if step.name == "gather" and names(operands[0], "latent"):
            array, indices = step.operands
            axes = step.params["dimension_numbers"].start_index_map
            lengths = tuple(array.shape[axis] for axis in axes)
            self.lookups.add(
                Lookup(operands[0], operands[1], array.shape, lengths, indices.aval.size)
            )
        if rule_of(step).kind == "factorisation":
            self.factorised |= names(operands[0], "argument")
        if step.name in ("eq", "ne") and step.operands[0] is not step.operands[1]:
            self.self_compared |= names(operands[0] & operands[1], "argument")
        is_nan_test = step.name == "ne" and step.operands[0] is step.operands[1]
        if (is_nan_test or step.name == "is_finite") and not names(operands[0], "latent"):
            self.nan_tested |= names(operands[0], "argument")

    def _follow_layers(self, step: Step, operands: list[Origins], merged: Origins) -> Origins:
        """A network multiplies weights with an activation of both data and other weights."""
        rule = rule_of(step)
        if rule.bends:
            # A `where` bends its input only if its condition is computed from that input.
            bent = operands[0] if step.name == "select_n" else merged
            if names(bent, "latent") and (self.closed_over_data or names(bent, "argument")):
                return merged | {_HIDDEN}
        elif rule.kind == "factorisation":
            return merged - {_HIDDEN}
        elif rule.kind == "product":
            for units, weights in ((0, 1), (1, 0)):
                is_layer = _HIDDEN in operands[units] and names(operands[weights], "latent")
                if is_layer and step.operands[weights].aval.size >= _MIN_HIDDEN_UNITS:
                    return merged | {NETWORK}
        return merged
