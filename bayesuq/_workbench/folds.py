"""Rows that are held out together, and the model without them."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.row_traces import RowArguments
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._methods.problem import bind_checked
from bayesuq._model.arguments import nest, select
from bayesuq._model.bound import BoundModel
from bayesuq._model.indexes import require_index_of
from bayesuq._model.source import Source
from bayesuq._seeds import derive_key, generator

DEFAULT_FOLDS = 10


def read_labels(name: str, given: Any, data: Any, num_rows: int) -> np.ndarray:
    """(rows,) codes from 0, in order of appearance, for labels or the name of their column."""
    import pandas as pd

    if isinstance(given, str):
        if given not in data:
            raise DataError(f"{name}= names {given!r}, which is not in the data.")
        given = data[given]
    require_index_of(data, name, given)
    if np.shape(given) != (num_rows,):
        raise DataError(
            f"{name} must give each of the {num_rows} rows a label; got shape {np.shape(given)}."
        )
    codes = pd.factorize(np.asarray(given))[0]
    if codes.min() < 0:
        raise DataError(f"{name} is missing in row {codes.argmin()}. Give every row a label.")
    if codes.max() == 0:
        raise DataError(f"{name} is the same in every row, so no rows would be left to fit.")
    return codes


def assign_folds(
    folds: Any, groups: np.ndarray | None, data: Any, num_rows: int, seed: int
) -> np.ndarray:
    """(rows,) each row's fold. It depends on nothing of the model, so that models are paired."""
    units = np.arange(num_rows) if groups is None else groups
    if isinstance(folds, str) or np.ndim(folds):
        given = read_labels("folds", folds, data, num_rows)
        if len(np.unique([units, given], axis=1).T) > units.max() + 1:
            raise DataError("folds splits a group. Give all the rows of a group the same fold.")
        return given
    most = max(num_rows, DEFAULT_FOLDS)
    if not (isinstance(folds, Integral) and 2 <= int(folds) <= most) or num_rows < 2:
        raise DataError(
            f"folds must be a whole number from 2 to the number of rows, {num_rows}, or a label "
            f"for each row; got {folds!r}."
        )
    sizes = np.bincount(units)
    shuffled = generator(derive_key(seed, "folds")).permutation(len(sizes))
    # Dealing out the largest groups first keeps the folds about equally large.
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    return (np.argsort(order) % int(folds))[units]


def on_rows(source: Source, rows: RowArguments, indices: np.ndarray) -> dict[str, Any]:
    """A model's arguments for some of the rows, in the form in which the user gave them."""

    def take(value: Any) -> Any:
        return value.iloc[indices] if hasattr(value, "iloc") else np.asanyarray(value)[indices]

    taken = {name: take(source.values[name]) for name in rows.arrays}
    taken |= {name: np.arange(len(indices)) for name in rows.numberings}
    return nest({**source.values, **taken, **dict.fromkeys(rows.counts, len(indices))})


def bind_rows(source: Source, whole: BoundModel, indices: np.ndarray) -> BoundModel:
    """The model on these rows alone. `whole` is `source` as it was bound."""
    values, _ = select(source.function, on_rows(source, rows_of(whole).arguments, indices))
    weights = None if whole.source.weights is None else whole.source.weights[indices]
    # A label keeps its number, unless the model counts the labels that are present.
    labels = {n: each for n, each in whole.source.categories.items() if n in whole.arguments.arrays}
    return bind_checked(
        replace(source, values=values, weights=weights, categories=labels, dates=None)
    )


def require_fixed_units(seen: np.ndarray, expected: np.ndarray) -> None:
    """Refuse a model that sees the same outcomes differently when it is fitted to other rows."""
    if not np.ma.allclose(seen, expected, rtol=1e-6):
        raise UnsupportedModelError(
            "The model rescales its target by a statistic of the rows, so each fit would be scored "
            "in other units. Rescale the target outside the model."
        )


def verdict_notes(fits: Sequence[Diagnostics], noun: str) -> list[str]:
    """How many of many fits are bad or unchecked, with the reasons of the first of each."""
    return [
        f"The verdict is {word} in {len(found)} of {len(fits)} {noun}. {' '.join(found[0].reasons)}"
        for word in ("bad", "unchecked")
        if (found := [fit for fit in fits if fit.verdict == word])
    ]
