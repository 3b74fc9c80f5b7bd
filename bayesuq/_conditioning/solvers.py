"""Which solver serves some of a model's latent sites."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from bayesuq._analysis.findings import Finding
from bayesuq._conditioning.conditional import Conditional
from bayesuq._conditioning.enumerated import Enumerated
from bayesuq._conditioning.forward import Forward
from bayesuq._conditioning.gaussian import Gaussian
from bayesuq._conditioning.weighted import Weighted
from bayesuq._model.bound import BoundModel

Solver = Callable[[BoundModel, tuple[str, ...]], Conditional | Finding]
# The exact ones first.
SOLVERS: tuple[Solver, ...] = (Forward.of, Enumerated.of, Gaussian.of, Weighted.of)


def condition(
    bound: BoundModel, unknown: Collection[str], solvers: Sequence[Solver] = SOLVERS
) -> Conditional | Finding:
    """The first of `solvers` that serves these sites, or why none does."""
    names, declined = tuple(name for name in bound.layout if name in unknown), []
    for solver in solvers:
        if not isinstance(found := solver(bound, names), Finding):
            return found
        declined.append(found)
    return replace(declined[-1], claim="; ".join(each.claim for each in declined))
