"""Showing that a value is linear or quadratic in some of a program's inputs."""

import math

from bayesuq._jaxpr.graph import Step, Value
from bayesuq._jaxpr.primitives import rule_of
from bayesuq._jaxpr.walk import Domain


class Degrees(Domain[float]):
    """A bound on each value's degree as a polynomial; `inf` if it is none."""

    def constant(self, value: Value) -> float:
        return 0.0

    def join(self, first: float, second: float) -> float:
        # A loop could raise a degree for ever, and past 2 it is of no use.
        return degree if (degree := max(first, second)) <= 2 else math.inf

    def chosen_by(self, fact: float) -> float:
        return math.inf if fact else 0.0

    def step(self, step: Step, operands: list[float]) -> list[float]:
        # Hessians are taken in forward mode, which a custom reverse rule forbids.
        if not any(operands) or step.has_reverse_rule:
            return [self.chosen_by(max(operands, default=0))] * len(step.results)
        return super().step(step, operands)

    def apply(self, step: Step, operands: list[float]) -> list[float]:
        return [rule_of(step).degree(step, operands)] * len(step.results)
