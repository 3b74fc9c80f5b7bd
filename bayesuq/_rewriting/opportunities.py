"""Which rewritings a model's structure allows, and which of them are worth their compilation.

That a density is quadratic, or a mean linear, is shown from the jaxpr. Which elements meet is a
guess from the sites' shapes, which `rewritten` holds against the original density.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

from bayesuq._analysis.degrees import Polynomials, trace_polynomials
from bayesuq._conditioning.precision import Shapes, Sparsity
from bayesuq._families.wrappers import core
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import data_size
from bayesuq._model.sites import Site
from bayesuq._rewriting.location_scale import FAMILIES
from bayesuq._rewriting.sufficient import Regression

GAUSSIAN = frozenset(
    {"Normal", "MultivariateNormal", "GaussianRandomWalk", "GaussianStateSpace", "ZeroSumNormal"}
)
_SERIES = ("GaussianRandomWalk", "GaussianStateSpace")
# Each element of a group costs a pass over the data, or three in a series.
MAX_WIDTH = 8
_MAX_WIDTH_ON_ROWS = 4
# Effects whose prior is fixed sample well as they are, until there are this many.
_MANY_EFFECTS = 200
# Gradients on fewer numbers cost less, over a whole fit, than the statistics take to compile.
_MUCH_DATA = 30_000
MAX_BORDER = 300


class Opportunities(NamedTuple):
    """What to try, best first: ways to hold a likelihood's statistics, and effects to integrate."""

    regressions: tuple[Regression, ...]
    effects: tuple[Sparsity, ...]


# A few names and shapes for each model that was fitted. It spares a refit from tracing again.
_known: dict[Hashable, Opportunities] = {}


def opportunities(bound: BoundModel) -> Opportunities:
    key = bound.structure.fingerprint, bound.structure.target
    if key not in _known:
        polynomials = cache(lambda: trace_polynomials(bound, _parts))
        regressions = _regressions(bound, polynomials) if data_size(bound) > _MUCH_DATA else ()
        width = MAX_WIDTH if regressions or data_size(bound) <= _MUCH_DATA else _MAX_WIDTH_ON_ROWS
        _known[key] = Opportunities(regressions, _effects(bound, polynomials, width))
    return _known[key]


def centrable(bound: BoundModel, integrated: Iterable[str] = ()) -> tuple[str, ...]:
    """The location-scale sites whose prior other latents set, apart from integrated effects."""
    structure, gone = bound.structure, set(integrated)
    return tuple(
        name
        for name in structure.layout
        if structure.sites[name].family in FAMILIES
        and structure.sites[name].parents
        and gone.isdisjoint({name, *structure.ancestors(name)})
    )


def _parts(sites: dict[str, Site]) -> dict[str, Any]:
    scored = {name: site for name, site in sites.items() if site.role != "deterministic"}
    normals = {
        name: (family.loc, family.scale, site.value * site.weight)
        for name, site in scored.items()
        if site.role == "observed" and type(family := core(site.distribution)).__name__ == "Normal"
    }
    density = sum(site.log_prob.sum() + site.log_jacobian for site in scored.values())
    return {"density": density, "normals": normals}


def shapes_of(bound: BoundModel, names: Iterable[str]) -> Shapes:
    return tuple((name, bound.structure.layout[name].shape) for name in names)


def by_length(shapes: Shapes) -> list[Shapes]:
    """Sets of sites with equally long first axes, which may be the same groups; largest first."""
    lengths = dict.fromkeys(shape[0] for _, shape in shapes if shape and shape[0] > 1)
    sets = [tuple(site for site in shapes if site[1][:1] == (length,)) for length in lengths]
    return sorted(sets, key=lambda sites: -sum(math.prod(shape) for _, shape in sites))


def is_series(bound: BoundModel, name: str) -> bool:
    facts = bound.structure.sites[name]
    return facts.scanned or facts.family in _SERIES


def _effects(
    bound: BoundModel, polynomials: Callable[[], Polynomials], max_width: int
) -> tuple[Sparsity, ...]:
    sites, found = bound.structure.sites, []
    gaussian = [name for name in bound.layout if sites[name].family in GAUSSIAN]
    for candidates in by_length(shapes_of(bound, gaussian)):
        has_parents = any(sites[name].parents for name, _ in candidates)
        if not has_parents and Sparsity(candidates).size < _MANY_EFFECTS:
            continue
        chosen = Sparsity()
        for site in sorted(candidates, key=lambda site: not sites[site[0]].parents):
            banded = chosen.banded or is_series(bound, site[0])
            wider = Sparsity((*chosen.grouped, site), banded=banded)
            is_cheap = wider.width <= max_width and wider.size < bound.size
            if is_cheap and polynomials().degrees(wider.names)["density"] == 2:
                chosen = wider
        found += [chosen] if chosen.grouped else []
    return tuple(found[:2])


def _regressions(
    bound: BoundModel, polynomials: Callable[[], Polynomials]
) -> tuple[Regression, ...]:
    name = bound.structure.target or ""
    if name not in bound.structure.row_sites or bound.structure.sites[name].family != "Normal":
        return ()
    mean, scale, observed = polynomials().degrees(bound.layout)["normals"][name]
    is_one_number = polynomials().shapes["normals"][name][1].size == 1
    if mean != 1 or observed or (scale and not is_one_number):
        return ()
    used = [n for n in bound.layout if polynomials().degrees([n])["normals"][name][0]]
    shapes = shapes_of(bound, used)
    layouts = [Sparsity(shared=shapes)] + [
        Sparsity(grouped, tuple(site for site in shapes if site not in grouped))
        for grouped in by_length(shapes)[:1]
    ]

    def cost(sparsity: Sparsity) -> int:
        return sparsity.size * sparsity.num_probes

    return tuple(
        Regression(name, sparsity, bool(scale))
        for sparsity in sorted(layouts, key=cost)
        if sparsity.width <= MAX_WIDTH
        and sparsity.border <= MAX_BORDER
        and cost(sparsity) < data_size(bound) / 2
    )
