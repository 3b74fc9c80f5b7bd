"""Rows of a typical group, or of a new one, in place of the fitted groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import listed
from bayesuq._analysis.starts import reference_position
from bayesuq._analysis.trials import unchanged
from bayesuq._checking.sensitivity import pooled_effects
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._estimates.summary import chosen_sites
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import is_numbers, nest, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.labels import with_labels
from bayesuq._queries.checks import scores, training_window
from bayesuq._queries.joint_rows import is_joint_target
from bayesuq._queries.new_data import own_latents
from bayesuq._queries.process import LatentProcess
from bayesuq._queries.query import Query
from bayesuq._queries.window import Window

_WAYS = ("typical", "new")
_NAME_THEM = "Name the sites of the effects, as in groups={{{!r}: 'typical'}}"


def grouped_query(
    bound: BoundModel, data: Any, groups: Any, query_on: Callable[[Any], Query]
) -> Query:
    """`query_on(data)` with other group effects. Rows that share a group still do."""
    if groups is None:
        return query_on(data)
    ways = _read_groups(bound, groups)
    try:
        query = query_on(data)
    except DataError:
        if (filled := _with_any_group(bound, data, ways)) is None:
            raise
        query = query_on(filled)
    query = query.edited(lambda window: _regrouped(window, ways))
    window = query.chunk(0, 1)
    require_no_conditioning(bound, window, "groups")
    for name in (n for n in own_latents(bound) if n not in window.latents.unknown):
        if name not in ways and (shared := bound.structure.ancestors(name) & ways.keys()):
            raise DataError(
                f"Each row's fitted {name!r} holds its group's {min(shared)!r}, which groups= "
                "would then not change. Pass units='new' too."
            )
    return replace(query, has_new_members=query.has_new_members or "new" in ways.values())


def require_no_conditioning(bound: BoundModel, window: Window, setting: str) -> None:
    """What is inferred from the training rows on the way would make up for any changed latent."""
    process = window.conditional
    if (isinstance(process, LatentProcess) and process.fitted is not None) or (
        process is not None and (is_joint_target(bound) or not hasattr(process, "sites"))
    ):
        raise UnsupportedModelError(
            f"{setting}= cannot be used here, since these rows are conditioned on the training "
            "rows. Write the model with latent values, and any process with a Cholesky factor."
        )


def _regrouped(window: Window, ways: Mapping[str, str]) -> Window:
    return replace(window, latents=replace(window.latents, groups=tuple(sorted(ways.items()))))


def _read_groups(bound: BoundModel, groups: Any) -> dict[str, str]:
    given = list(groups.values()) if isinstance(groups, Mapping) else [groups]
    if not all(isinstance(way, str) and way in _WAYS for way in given):
        raise DataError(f"groups must be 'typical', 'new' or {{site: either}}; got {groups!r}.")
    if isinstance(groups, Mapping):
        ways = {name: groups[name] for name in chosen_sites(groups, bound.layout, "groups")}
    else:
        ways = dict.fromkeys(bound.derived(_group_sites), groups)
    if improper := sorted(ways.keys() & bound.structure.unsampleable):
        raise UnsupportedModelError(
            f"groups= needs the prior of {improper[0]!r}, which cannot be sampled. Give it a "
            "proper one."
        )
    return ways


def _group_sites(bound: BoundModel) -> list[str]:
    """The latents whose members are looked up by an index: the pooled ones, if there are any."""
    sites, rows = bound.structure.sites, rows_of(bound)
    is_untraced = not set(rows.arguments.arrays) <= bound.arguments.arrays.keys()
    by_index: dict[frozenset[str], set[str]] = {}
    for lookup in bound.structure.dataflow.lookups:
        arguments = names(lookup.indices, "argument")
        # An array with an entry per row is read by a class, as a Categorical's logits are.
        if not (arguments or (is_untraced and lookup.size >= rows.size)) or (
            rows.size in lookup.shape and rows.size not in lookup.lengths
        ):
            continue
        latents = names(lookup.array, "latent") - dict(rows.latents).keys()
        found = {n for n in latents if set(lookup.lengths) & set(sites[n].shape)}
        found = {n for n in found if set(lookup.lengths) & set(sites[n].plates.values())} or found
        if len({len(sites[name].shape) for name in found}) > 1:
            raise DataError(
                f"Any of {listed(sorted(found))} could hold the groups' effects. "
                f"{_NAME_THEM.format(max(found))}."
            )
        if found:
            by_index.setdefault(arguments, set()).update(found)
    indexed = sorted(set[str]().union(*by_index.values()))
    pooled = {name for name in indexed if sites[name].parents}
    if len(indexed) > max(1, len(pooled)):
        observed = [name for name, site in sites.items() if site.role == "observed"]
        pooled |= pooled_effects(bound, reference_position(bound), observed).intersection(indexed)
    if pooled or len(by_index) == 1:
        return sorted(pooled or indexed)
    problem = (
        f"None of {listed(indexed)} has a learnt prior, so which are group effects is not clear"
        if indexed
        else f"The model looks up none of {listed(list(bound.layout))} by group, as in a[group]"
    )
    raise DataError(f"{problem}. {_NAME_THEM.format((indexed or list(bound.layout))[-1])}.")


def _with_any_group(bound: BoundModel, data: Any, ways: Mapping[str, str]) -> Any:
    """The data with fitted groups in place of absent or unseen ones; `None` if it matters which."""
    given, training = select(bound.source.function, data)[0], bound.arguments
    indices = bound.structure.dataflow.index_arguments | training.static.values.keys()
    indices -= bound.structure.observed_arguments(bound.structure.row_sites)
    renamed = _as_fitted_labels(bound, given, "new" in ways.values())
    absent = {
        name: np.full_like(column, column[0])
        for name in rows_of(bound).arguments.arrays
        if name in indices and (given.get(name) is None or name in renamed)
        if is_numbers(column := training.values[name]) and column.dtype.kind == "i"
        if column.ndim == 1
    }
    if data is None or not absent:
        return None
    windows = [training_window(bound, each) for each in (training, training.updated(absent))]
    for tried in (dict.fromkeys(ways, "typical"), ways):
        if not unchanged(bound, *scores(bound, *(_regrouped(each, tried) for each in windows))):
            return None
    labelled = with_labels(bound.source)
    size = max(
        [1, *(len(given[n]) for n in rows_of(bound).arguments.arrays if np.ndim(given.get(n, 0)))]
    )
    return nest(given | {n: renamed.get(n, labelled[n][np.zeros(size, int)]) for n in absent})


def unseen_labels(bound: BoundModel, data: Any) -> tuple[str, ...]:
    """As `new_labels`, for a grouped query, whose model may have no room for more groups."""
    given = select(bound.source.function, data)[0]
    outcomes = bound.structure.observed_arguments(bound.structure.row_sites)
    found = {
        f"{name}={label}"
        for name, known in bound.source.categories.items()
        if given.get(name) is not None and name not in outcomes
        for label in pd.unique(np.ravel(np.asarray(given[name], object)))
        if label not in known
    }
    return tuple(sorted(found))


def _as_fitted_labels(bound: BoundModel, given: Mapping[str, Any], apart: bool) -> dict[str, Any]:
    """Each column with unseen labels, relabelled; if groups must stay `apart`, only one to one."""
    renamed = {}
    for name, labels in bound.source.categories.items():
        if given.get(name) is None or np.ndim(given[name]) > 1:
            continue
        codes, own = pd.factorize(np.ravel(np.asarray(given[name], object)), sort=True)
        has_room = len(own) <= len(labels) or not apart
        if has_room and (codes >= 0).all() and not set(own) <= set(labels):
            column = pd.Categorical.from_codes(codes % len(labels), labels)
            renamed[name] = column if np.ndim(given[name]) else column[0]
    return renamed
