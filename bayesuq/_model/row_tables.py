"""Per-row arguments as arrays, or as a DataFrame that the model reads by column."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesuq._errors import DataError
from bayesuq._jaxpr.graph import Value, trace
from bayesuq._jaxpr.origins import Dataflow, Origin, names
from bayesuq._model.arguments import Arguments, Model, is_frame
from bayesuq._model.coordinates import sites_at
from bayesuq._model.structure import Structure
from bayesuq._runtime.code_hash import digest
from bayesuq._runtime.programs import tracing


def take_rows(value: Any, indices: Any) -> Any:
    return value.iloc[indices] if is_frame(value) else value[indices]


def join_rows(parts: Sequence[Any]) -> Any:
    if not is_frame(parts[0]):
        return np.concatenate(parts)
    import pandas

    return pandas.concat(parts)


def complete_rows(values: Sequence[Any]) -> np.ndarray:
    """The indices of the rows without NaN; or with the fewest, if all have some."""
    gaps = (value.isna().to_numpy() if is_frame(value) else np.isnan(value) for value in values)
    counts = sum(each.reshape(len(each), -1).any(axis=1) for each in gaps)
    return np.flatnonzero(counts == np.min(counts))


def altered(value: Any, rows: slice, columns: Collection[Any] = ()) -> Any:
    """`value` with something else of its own in these rows; a table, in these columns."""
    changed = value.copy()
    if is_frame(value):
        for column in columns:
            # Cells may be lists, which pandas would compare and assign item by item.
            keys = (
                value[column].astype(object).map(repr)
                if value[column].dtype.kind == "O"
                else value[column]
            )
            others = np.flatnonzero(
                (keys != keys.iloc[rows.start]).fillna(False) & value[column].notna()
            )
            if len(others):
                sources = np.arange(len(value))
                sources[rows] = others[0]
                changed[column] = value[column].array.take(sources)
        return changed
    complete = value[complete_rows([value])]
    differences = (complete != value[rows.start]).reshape(len(complete), -1).sum(axis=1)
    changed[rows] = complete[np.argmax(differences)]
    return changed


def like_table(name: str, table: Any, training: Any, hidden: Collection[Any]) -> tuple[Any, list]:
    """New rows with the training table's columns, and those for which a training row stands in.

    They are the `hidden` ones, and any that is absent or holds an unforeseen gap or label.
    """
    if not is_frame(table):
        raise DataError(f"Pass the new rows as a DataFrame in {name!r}, as in the fit.")
    stand_ins = training.iloc[np.full(len(table), complete_rows([training])[0])]
    result, blank = stand_ins.set_axis(table.index), []
    for column, known in training.items():
        given = None if column in hidden else table.get(column)
        if given is not None and known.dtype == "category":
            given = given.astype(object).where(given.isin(known.cat.categories)).astype(known.dtype)
        if given is None or (given.isna().any() and not known.isna().any()):
            blank.append(column)
        else:
            result[column] = given.array
    return result, blank


def observed_columns(structure: Structure, site: str, name: str, table: Any) -> list[Any]:
    """The columns of a table from which a site's value is computed."""
    found = names(structure.sites[site].value_from, f"column of {name}")
    return [column for column in table.columns if repr(column) in found]


def with_table_origins(model: Model, arguments: Arguments, structure: Structure) -> Structure:
    """Find observed values that come from a table, by reordering each of its columns in turn."""
    tables = {name: value for name, value in arguments.static.values.items() if is_frame(value)}
    sites = dict(structure.sites)
    unexplained = [
        n for n, site in sites.items() if site.role == "observed" and not site.value_from
    ]
    if not (tables and unexplained):
        return structure

    def constants(arguments: Arguments) -> list[Any]:
        def values(arguments: Arguments) -> list[Any]:
            found = sites_at(model, structure.layout, jnp.zeros(structure.size), arguments)
            return [found[name].value for name in unexplained]

        with tracing(np.dtype("float64")):
            graph = trace(values, arguments)[0]
        return _Constants().through(graph, [frozenset()] * len(graph.inputs))

    before = constants(arguments)
    for name, table in tables.items():
        for column in table.columns.unique():
            rolled = table.copy()
            rolled[column] = (
                table[column].iloc[np.roll(np.arange(len(table)), 1)].set_axis(table.index)
            )
            after = constants(arguments.updated({name: rolled}))
            for site, old, new in zip(unexplained, before, after, strict=True):
                if old != new:
                    found = {Origin("argument", name), Origin(f"column of {name}", repr(column))}
                    sites[site] = replace(sites[site], value_from=sites[site].value_from | found)
    return replace(structure, sites=sites)


class _Constants(Dataflow):
    """The constants that each value is computed from."""

    def constant(self, value: Value) -> Any:
        return frozenset({Origin("constant", digest(value.constant).text)})
