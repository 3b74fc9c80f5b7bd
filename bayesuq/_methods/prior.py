"""Exact draws from the prior."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bayesuq._conditioning.prior import exact_prior_positions
from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._model.placeholders import with_placeholders
from bayesuq._model.source import Source


@dataclass(frozen=True, kw_only=True)
class Prior(Method):
    """Draw each site from its prior, given those before it. The target may be left out.

    The result predicts as any posterior does, which shows what the priors say of the data.

    Attributes:
        num_draws: How many draws to make.

    Examples:
        >>> prior = bq.fit(model, train, bq.Prior())
        >>> prior.predict({"x": [0.0]}).std.round()
        array([10.])
    """

    name: ClassVar[str] = "prior"
    num_draws: int = 4000

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        positions = exact_prior_positions(bound, key, self.num_draws)
        missing = " and ".join(map(repr, bound.source.placeholders))
        reason = f"the data has no {missing}" if missing else "no observed site counts"
        return Approximation(
            positions[None],
            checks=(Check("exact_draws", 1.0, 1.0, passed=True, certifies=True),),
            notes=(f"These draws are from the prior: {reason}.",),
        )


def without_target(source: Source, method: Method) -> tuple[Source, Method]:
    """What to fit, and how, allowing for a target that is missing. `None` asks for the prior."""
    if isinstance(method, Prior):
        return with_placeholders(source, always=True), method
    if unset := {name for name, value in source.values.items() if value is None}:
        filled = with_placeholders(source, always=False)
        if unset & set(filled.placeholders):
            return filled, Prior()
    return source, method
