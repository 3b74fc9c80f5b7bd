"""One analysis of a model for several fits, each of which is timed as if it were alone."""

import time
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self

from bayesuq._methods.base import Method
from bayesuq._model.bound import BoundModel
from bayesuq._model.problem import bind_checked
from bayesuq._model.source import Source
from bayesuq._posterior.fit import fit_bound
from bayesuq._posterior.record import FitState
from bayesuq._runtime.programs import Program, reused_compilation
from bayesuq._seeds import derive_key


def import_late_libraries() -> None:
    """Before timing fits. Otherwise the first method to need one of these would pay for it."""
    for name in ("arviz_stats.base", "optax"):
        import_module(name)


@dataclass(frozen=True)
class Analysis:
    """A bound model as it stood before any fit.

    Attributes:
        seconds: What the analysis costs a process that has compiled nothing.
        programs: The compiled code that this cost includes.
    """

    bound: BoundModel
    seconds: float
    programs: frozenset[Program]

    @classmethod
    def of(cls, source: Source) -> Self:
        started = time.perf_counter()
        with reused_compilation() as reused:
            bound = bind_checked(source)
        seconds = time.perf_counter() - started + reused.seconds
        return cls(bound, seconds, frozenset(reused.found_ready))

    def fresh(self) -> BoundModel:
        """The model, in a copy that keeps to itself whatever it works out on demand."""
        return replace(self.bound)

    def fit(self, method: Method, *, seed: int, label: str, progress: bool | None) -> FitState:
        """A fit without its model, which the caller has and a worker need not send back.

        Its `seconds` include the analysis and all the compiled code it used, whoever compiled it.
        """
        import_late_libraries()
        key = derive_key(seed, label)
        with reused_compilation() as reused:
            found = fit_bound(self.fresh(), method, key, seed=seed, label=label, progress=progress)
        for program in self.programs:
            reused.found_ready.pop(program, None)
        return replace(found, seconds=self.seconds + found.seconds + reused.seconds, bound=None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.seconds, self.bound.source)


def _in_worker(seconds: float, source: Source) -> Analysis:
    """Every worker charges the caller's figure, however warm it is itself."""
    return replace(Analysis.of(source), seconds=seconds)
