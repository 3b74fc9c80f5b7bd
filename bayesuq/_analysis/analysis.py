"""The one place to ask about a model's structure. Each answer is worked out when first needed."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from bayesuq._analysis.degrees import Polynomials, trace_polynomials
from bayesuq._analysis.elements import reaches
from bayesuq._analysis.findings import Finding, listed
from bayesuq._analysis.row_traces import permutations
from bayesuq._analysis.rows import Rows, find_rows
from bayesuq._jaxpr.origins import Origin
from bayesuq._model.bound import BoundModel
from bayesuq._runtime.code_hash import digest
from bayesuq._runtime.programs import tracing

Answer = TypeVar("Answer")
GAUSSIAN = frozenset(
    {"Normal", "MultivariateNormal", "GaussianRandomWalk", "GaussianStateSpace", "ZeroSumNormal"}
)
_SERIES = ("GaussianRandomWalk", "GaussianStateSpace")
_MAX_KNOWN = 16
# Answers that hold for any data of one shape, so that a refit does not trace the model again.
_known: dict[Hashable, dict[Hashable, Any]] = {}


class Analysis:
    """Get it from `analysis_of`."""

    def __init__(self, bound: BoundModel) -> None:
        self._bound = bound

    @cached_property
    def rows(self) -> Rows:
        """They are followed in float64, whatever the model's precision."""
        exact = self._bound.astype("float64")
        return self.shared(("rows", permutations(exact)), lambda: find_rows(exact))

    @property
    def degrees(self) -> Polynomials:
        return self.shared("degrees", lambda: trace_polynomials(self._bound))

    def shared(self, question: Hashable, answer: Callable[[], Answer]) -> Answer:
        """`answer()`, unless it is known for the same code on data of the same shape."""
        with tracing(self._bound.dtype):
            _known[self._key] = answers = _known.pop(self._key, {})
            if len(_known) > _MAX_KNOWN:
                del _known[next(iter(_known))]
            if question not in answers:
                answers[question] = answer()
        return answers[question]

    @cached_property
    def _key(self) -> Hashable:
        structure, source = self._bound.structure, self._bound.source
        # On 100 rows, `x / 100` and `x / len(x)` have one fingerprint, so the code counts too.
        code = structure.fingerprint, digest(source.function).text, self._bound.arguments.static
        return *code, structure.targets, structure.row_sites, source.rows

    def is_series(self, name: str) -> bool:
        """Whether a latent site's first axis is time."""
        facts = self._bound.structure.sites[name]
        return facts.scanned or facts.family in _SERIES

    def groups(self, names: Iterable[str]) -> list[dict[str, int]]:
        """Sets of these latent sites that may share their groups, with each one's axis of them.

        The largest set comes first. Equal lengths are all that ties two sites, so it is a guess.
        """
        shapes = {name: self._bound.structure.layout[name].shape for name in names}
        axes = {n: self._group_axis(n) for n, shape in shapes.items() if math.prod(shape) > 1}
        lengths = dict.fromkeys(shapes[name][axis] for name, axis in axes.items())
        sets = [{n: a for n, a in axes.items() if shapes[n][a] == size} for size in lengths]
        return sorted(sets, key=lambda sites: -sum(math.prod(shapes[name]) for name in sites))

    def _group_axis(self, name: str) -> int:
        """The longest axis along which no term of the density reads two of a site's elements."""
        structure = self._bound.structure
        shape = structure.layout[name].shape
        axes = sorted((a for a, size in enumerate(shape) if size > 1), key=lambda a: -shape[a])
        is_plain = axes[0] == 0 and shape.count(shape[0]) == 1
        if len(axes) == 1 or is_plain or self.is_series(name):
            return min(axes)
        readers = [n for n, site in structure.sites.items() if name in site.reads]
        numberings = [((Origin("latent", name), axis),) for axis in axes]
        for axis, terms in zip(axes, reaches(self._bound, numberings, readers), strict=True):
            if not any(reach.width for reach in terms.values()):
                return axis
        return min(axes)

    @property
    def findings(self) -> list[Finding]:
        """The target, the rows and the groups."""
        structure, source, rows = self._bound.structure, self._bound.source, self.rows
        found = []
        if structure.targets:
            families = dict.fromkeys(structure.sites[name].family for name in structure.targets)
            claim = f"{listed(structure.targets)}, observed as {' and '.join(families)}"
            found.append(Finding("target", claim, "declared" if source.target else "proved"))
        else:
            observed = [name for name, site in structure.sites.items() if site.holds_data]
            claim = f"it could be {listed(observed)}" if observed else "no site observes rows"
            found.append(Finding("target", claim, remedy="Name it with target=" * bool(observed)))
        found.append(rows.finding)
        if own := [name for name, _ in rows.latents]:
            found.append(Finding("units", f"each row has its own {listed(own)}"))
        effects = [n for n in structure.layout if n not in own and self._is_effect(n)]
        for sites in self.groups(effects):
            name, axis = next(iter(sites.items()))
            count = structure.layout[name].shape[axis]
            claim = f"{listed([*sites])} {'have' if len(sites) > 1 else 'has'} {count:,} members"
            found.append(Finding("groups", claim, "guessed"))
        return found

    def _is_effect(self, name: str) -> bool:
        facts = self._bound.structure.sites[name]
        return bool(facts.plates or facts.parents)


def analysis_of(bound: BoundModel) -> Analysis:
    return bound.derived(Analysis)


def rows_of(bound: BoundModel) -> Rows:
    return analysis_of(bound).rows
