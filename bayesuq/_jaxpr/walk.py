"""The one walk over a traced program. An analysis is a `Domain`: the facts that it carries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Generic, TypeVar

import jax.numpy as jnp

from bayesuq._jaxpr.graph import Graph, Step, Value

Fact = TypeVar("Fact")
_CONTROL = ("call", "scan", "while", "cond", "solve")


class Domain(ABC, Generic[Fact]):
    """What is known of each array. An unknown step gets the most cautious fact."""

    @abstractmethod
    def constant(self, value: Value) -> Fact:
        """The fact of an array that the program holds."""

    @abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """The fact of an array that may be either. Joining again and again must come to rest."""

    @abstractmethod
    def apply(self, step: Step, operands: list[Fact]) -> list[Fact]:
        """The facts of a primitive's results."""

    def read(self, value: Value, fact: Fact) -> Fact:
        """A value's fact as its readers get it."""
        return fact

    def chosen_by(self, fact: Fact) -> Fact:
        """What a result inherits from the value that picks its branch, or stops its loop."""
        return fact

    def through(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of a program's outputs."""
        known = dict(zip(graph.inputs, inputs, strict=True))

        def fact(value: Value) -> Fact:
            if value not in known:
                known[value] = self.constant(value)
            return self.read(value, known[value])

        for step in graph.steps:
            results = self.step(step, [*map(fact, step.operands)])
            known.update(zip(step.results, results, strict=True))
        return [*map(fact, graph.outputs)]

    def step(self, step: Step, operands: list[Fact]) -> list[Fact]:
        rule = getattr(self, f"through_{step.name}") if step.name in _CONTROL else self.apply
        return rule(step, operands)

    def through_call(self, step: Step, operands: list[Fact]) -> list[Fact]:
        return self.through(step.bodies[0], operands)

    def through_solve(self, step: Step, operands: list[Fact]) -> list[Fact]:
        vectors = operands[sum(step.params["const_lengths"]) :]
        return self.through(step.bodies[0], operands[step.span.start : step.span.stop] + vectors)

    def through_cond(self, step: Step, operands: list[Fact]) -> list[Fact]:
        branches = [self.through(body, operands[1:]) for body in step.bodies]
        choice = self.chosen_by(operands[0])
        return [reduce(self.join, each, choice) for each in zip(*branches, strict=True)]

    def through_scan(self, step: Step, operands: list[Fact]) -> list[Fact]:
        before, after = operands[: step.span.start], operands[step.span.stop :]
        return self.fixed_point(
            lambda carry: self.through(step.bodies[0], before + carry + after),
            operands[step.span.start : step.span.stop],
        )

    def through_while(self, step: Step, operands: list[Fact]) -> list[Fact]:
        (test, body), tested = step.bodies, step.params["cond_nconsts"]
        carry = self.fixed_point(
            lambda carry: self.through(body, operands[tested : step.span.start] + carry),
            operands[step.span.start :],
        )
        stop = self.chosen_by(self.through(test, operands[:tested] + carry)[0])
        return [self.join(fact, stop) for fact in carry]

    def fixed_point(
        self, body: Callable[[list[Fact]], list[Fact]], carry: list[Fact]
    ) -> list[Fact]:
        """A loop's results, which start with its carry, once that holds all that can reach it."""
        while True:
            results = body(carry)
            grown = [*map(self.join, carry, results)]
            if grown == carry:
                return carry + results[len(carry) :]
            carry = grown


class Evaluation(Domain[Any]):
    """Runs a program again, while tracing, with `replace(value, array)` in place of each array.

    Only the calls among `opened` are entered, so that all others keep their own derivatives.
    """

    def __init__(self, replace: Callable[[Value, Any], Any], opened: Callable[[Step], bool]):
        self._replace, self._opened = replace, opened

    def constant(self, value: Value) -> Any:
        return value.constant

    def join(self, first: Any, second: Any) -> Any:
        raise TypeError("Arrays are not joined: loops and branches run as they are.")

    def apply(self, step: Step, operands: list[Any]) -> list[Any]:
        return step.run(*operands)

    def read(self, value: Value, fact: Any) -> Any:
        return self._replace(value, fact)

    def step(self, step: Step, operands: list[Any]) -> list[Any]:
        is_opened = step.name == "call" and self._opened(step)
        return self.through_call(step, operands) if is_opened else self.apply(step, operands)

    def arrays(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, of which a constant may have been a Python number."""
        return [*map(jnp.asarray, self.through(graph, inputs))]
