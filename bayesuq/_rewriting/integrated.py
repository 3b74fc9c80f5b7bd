"""Coordinates without the effects in which the posterior is Gaussian (Lai and Sheldon 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.analysis import GAUSSIAN, analysis_of
from bayesuq._analysis.findings import Finding, listed
from bayesuq._analysis.gaussian_field import field_of
from bayesuq._conditioning.banded import Banded, band_of
from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.field_terms import probes_of
from bayesuq._conditioning.gaussian import Gaussian
from bayesuq._conditioning.precision import MAX_WIDTH, Sparsity, grouped_by
from bayesuq._conditioning.sparse import Pattern
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Wrapping, layout_of
from bayesuq._model.evaluation import data_size
from bayesuq._model.sites import Site, factor_site
from bayesuq._model.source import Batch
from bayesuq._rewriting.rewrite import Rewrite, Rewritten
from bayesuq._rewriting.sufficient import MUCH_DATA, regressions, work_of

_NAME = "integrate out"
# On many rows, each element of a group costs a pass over the data.
_MAX_WIDTH_ON_ROWS = 4
# Effects whose prior is fixed sample well as they are, until there are this many.
_MANY_EFFECTS = 200


@dataclass(frozen=True)
class WithoutEffects(Wrapping):
    """Coordinates that leave out the sites of `inner` that `solver` solves for.

    Attributes:
        row_terms: The sites that the rows' weights apply to.
    """

    solver: Gaussian
    row_terms: tuple[str, ...]

    @property
    def has_second_derivatives(self) -> bool:
        """The effects' mean is held still, which only the gradient does not notice."""
        return False

    def given(self, model: Model, position: Any, data: Batch) -> Given:
        """The model in `inner`, for all but the effects."""
        blocks = {name: block.read(position) for name, block in self.layout.items()}
        return Given(model, self.inner, blocks, data, self.row_terms)

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        given = self.given(model, position, data)
        mean, volume = self.solver.mean_and_volume(given)
        sites = self.inner.sites(model, given.position(mean), data)
        return sites | {"/".join(("", *self.solver.unknown)): factor_site(volume)}

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        given = self.given(model, position, data)
        effects, log_density = self.solver.draw_with_density(given, key)
        lifted, excess = self.inner.to_model(model, given.position(effects), key, data)
        return lifted, excess - log_density

    def locate(self, model: Model, sites: Mapping[str, Site], data: Batch) -> Any:
        whole = self.inner.locate(model, sites, data)
        return jnp.concatenate([self.inner.layout[n].read(whole).ravel() for n in self.layout])


def without_effects(
    bound: BoundModel, sparsity: Sparsity, solver: Gaussian | None = None
) -> BoundModel:
    """Its density is exact only if the model's is quadratic in the effects."""
    kept = {name: block.shape for name, block in bound.layout.items() if name not in sparsity.names}
    solver = solver or Gaussian(sparsity, work_of(bound))
    coordinates = WithoutEffects(layout_of(kept), bound.coordinates, solver, bound.row_terms)
    return replace(bound, coordinates=coordinates)


def pays_in_a_sampler(bound: BoundModel) -> bool:
    """Whether integrating out gains a sampler more than it costs, where centring is allowed."""
    if not (choices := _effects(bound)) or choices[0].banded:
        return True
    best, sites = choices[0], bound.structure.sites
    if not all(sites[name].parents for name in best.names):
        return True
    if data_size(bound) > MUCH_DATA:
        # Each gradient would pass over the rows several times, and crossed effects would remain.
        return bool(regressions(bound)) or bound.size - best.size < _MANY_EFFECTS
    # Blocks take longer to compile than a few groups take to sample.
    return best.width == 1 or best.size >= _MANY_EFFECTS


def _as_band(bound: BoundModel) -> BoundModel | None:
    """Without all its Gaussian effects, if some are states that look back more than one step."""
    structure, analysis = bound.structure, analysis_of(bound)
    if not any(structure.sites[name].scanned for name in bound.layout):
        return None
    field = grouped_by(bound.layout, {}, field_of(bound))
    states = [name for name in field.names if structure.sites[name].scanned]
    if not states or field.size == bound.size or analysis.degrees.degrees(field.names).density != 2:
        return None
    if (pattern := Pattern.of(bound, field)) is None:
        return None
    if any(_holds(choice, field, pattern) for choice in _effects(bound)[:1]):
        return None
    if (probes := probes_of(bound, field, pattern)) is None:
        return None
    if (band := band_of(pattern, probes)) is None:
        return None
    solver = Banded(field, work_of(bound), pattern.sites, band[1])
    return without_effects(bound, field, solver).with_state(band[0])


def _holds(sparsity: Sparsity, field: Sparsity, pattern: Pattern) -> bool:
    """Whether the groups of `sparsity` meet only their neighbours, in a pattern of `field`."""
    axes, groups = dict(zip(sparsity.names, sparsity.axes, strict=True)), []
    for name, shape in field.shared:
        groups.append(np.indices(shape)[axes[name]] if name in axes else np.full(shape, np.nan))
    group = np.concatenate([each.ravel() for each in groups])
    return not (np.abs(group[pattern.rows] - group[pattern.columns]) > sparsity.banded).any()


def _integrate(original: BoundModel, bound: BoundModel, attempt: int) -> Rewritten | Finding:
    if original.dtype != np.float64:
        return Finding(_NAME, "a precision matrix squares the conditioning, too much for float32")
    choices = [without_effects(bound, sparsity) for sparsity in _effects(original)]
    if bound is original and (banded := original.derived(_as_band)):
        choices.insert(0, banded)
    if attempt >= len(choices):
        return Finding(_NAME, "the posterior is not Gaussian in any effects of groups or a series")
    names = [name for name in bound.layout if name not in choices[attempt].layout]
    claim = (
        f"the posterior is Gaussian in {listed(names)}, given the other sites. "
        "These effects were integrated out, and drawn exactly afterwards (marginalize=False turns "
        "this off)"
    )
    return Rewritten(choices[attempt], Finding(_NAME, claim))


def _effects(bound: BoundModel) -> tuple[Sparsity, ...]:
    """What to integrate out, best first. Which elements meet is a guess, which the audit tests."""
    return analysis_of(bound).shared("effects", lambda: _find_effects(bound))


def _find_effects(bound: BoundModel) -> tuple[Sparsity, ...]:
    analysis, sites, found = analysis_of(bound), bound.structure.sites, []
    is_cheap = data_size(bound) <= MUCH_DATA or regressions(bound)
    max_width = MAX_WIDTH if is_cheap else _MAX_WIDTH_ON_ROWS
    gaussian = [name for name in bound.layout if sites[name].family in GAUSSIAN]
    for axes in analysis.groups(gaussian):
        has_parents = any(sites[name].parents for name in axes)
        together = grouped_by(bound.layout, axes)
        # With one for each row, they are squeezed as the noise shrinks, whatever their prior.
        is_by_row = together.num_groups == bound.num_rows
        if not has_parents and not is_by_row and together.size < _MANY_EFFECTS:
            continue
        chosen = Sparsity()
        for name in sorted(axes, key=lambda name: not sites[name].parents):
            wider = grouped_by(bound.layout, {n: axes[n] for n in (*chosen.names, name)})
            wider = replace(wider, banded=any(map(analysis.is_series, wider.names)))
            is_small = wider.width <= max_width and wider.size < bound.size
            if is_small and analysis.degrees.degrees(wider.names).density == 2:
                chosen = wider
        found += [chosen] if chosen.grouped else []
    return tuple(found[:2])


INTEGRATE = Rewrite(_NAME, frozenset({"latents"}), _integrate, lambda bound: bool(_effects(bound)))
