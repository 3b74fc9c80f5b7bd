"""Text and categorical columns as group numbers, and the labels of a plate's members."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any

import jax
import numpy as np

from bayesuq._errors import BayesuqError, DataError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Arguments, as_numbers, is_numbers, parameters
from bayesuq._model.coordinates import discover_layout
from bayesuq._model.indexes import is_indexed
from bayesuq._model.source import Source, is_text
from bayesuq._model.structure import Structure, analyse
from bayesuq._model.traced_arguments import trace_arguments
from bayesuq._runtime.programs import tracing


def _categorical(value: Any) -> Any:
    """The dtype of a pandas categorical, or `None`."""
    dtype: Any = getattr(value, "dtype", None)
    return dtype if hasattr(dtype, "categories") else None


def _is_numbered(value: Any) -> bool:
    return _categorical(value) is not None and value.dtype.categories.dtype.kind in "iu"


def _plain(label: Any) -> Any:
    """Labels such as intervals and dates go by their text, which a file can hold."""
    label = label.item() if isinstance(label, np.number | np.bool_) else label
    return label if isinstance(label, int | float | str) else str(label)


def _labels(name: str, value: Any, coords: Mapping[str, list[Any]]) -> list[Any]:
    """A column's labels: in the order of `coords` if it lists them, else in pandas' order."""
    import pandas

    column = value if _categorical(value) is not None else np.asarray(value, object).ravel()
    own = [*map(_plain, pandas.Categorical(column).categories)]
    listing = [plate for plate, labels in coords.items() if set(own) <= set(labels)]
    if is_text(own) and listing:
        return coords[min(listing, key=lambda plate: (plate != name, len(coords[plate])))]
    return coords[name] if name in listing else own


def _codes(name: str, value: Any, labels: list[Any]) -> np.ndarray:
    """Each entry's place among the labels; -1 if it has none."""
    import pandas

    column = np.asarray(value, object)
    entries, distinct = pandas.factorize(column.ravel())
    if (missing := entries.reshape(column.shape) < 0).any():
        raise DataError(
            f"Argument {name!r} has no label in row {np.argwhere(missing)[0, 0]} (counting from "
            "0). Drop such rows, or give them a label of their own."
        )
    places = {label: place for place, label in enumerate(labels)}
    found = np.array([places.get(_plain(each), -1) for each in distinct], int)
    return found[entries].reshape(column.shape)


def _in_order_of(values: Mapping[str, Any], categories: Mapping[str, list[Any]]) -> dict[str, Any]:
    """With each pandas object that describes a column's groups, by label, put in their order."""
    ordered = dict(values)
    for (column, labels), (name, value) in product(categories.items(), values.items()):
        if not (is_indexed(value) and is_text(labels) and column in values):
            continue
        # As long as the column itself, it has an entry per row.
        if np.size(values[column]) != len(value) == len(labels):
            own, across = ([*map(_plain, each)] for each in (value.index, value.T.index))
            if set(own) == set(labels):
                value = value.iloc[_codes(name, labels, own)]
                is_square = value.ndim == 2 and set(across) == set(labels)
                ordered[name] = value.iloc[:, _codes(name, labels, across)] if is_square else value
    return ordered


def with_codes(source: Source) -> Source:
    """The source with group numbers in place of the labels that the model cannot take as text."""
    columns = {n: v for n, v in source.values.items() if is_text(v) or _categorical(v) is not None}
    if not columns:
        return source

    def coded(chosen: Iterable[str]) -> Source:
        labels = {
            n: source.categories.get(n) or _labels(n, columns[n], source.coords) for n in chosen
        }
        values = _in_order_of(source.values, labels)
        values |= {name: _codes(name, values[name], labels[name]) for name in labels}
        categories = {**source.categories, **labels}
        return replace(source, values=values, categories=categories)

    # A model may read text itself, so only what it fails on is coded. Columns are tried first.
    text = sorted(
        (n for n in columns if not _is_numbered(columns[n])), key=lambda n: -len(columns[n])
    )
    chosen, failure = [], None
    for count in range(len(text) + 1):
        try:
            arguments, structure = _trace(coded(chosen := text[:count]))
            break
        except BayesuqError as error:
            failure = error
    else:
        assert failure is not None
        raise failure
    for name in chosen[:-1]:
        with suppress(BayesuqError):
            fewer = [other for other in chosen if other != name]
            (arguments, structure), chosen = _trace(coded(fewer)), fewer
    for name in chosen:
        ordered = getattr(_categorical(columns[name]), "ordered", False)
        _require_groups(name, ordered, arguments, structure)
        _refuse_comparison(name, source, arguments)
    # A categorical of whole numbers stays those numbers, unless the model indexes with it.
    numbered = sorted((columns.keys() - text) & structure.dataflow.index_arguments)
    return coded([*chosen, *numbered])


def _trace(source: Source) -> tuple[Arguments, Structure]:
    model, dtype = source.function, np.dtype(source.dtype or "float64")
    values = {name: as_numbers(value) for name, value in source.values.items()}
    arguments, layout = trace_arguments(model, source.values, values, dtype)
    return arguments, analyse(model, arguments, layout, dtype)


def _require_groups(name: str, ordered: bool, arguments: Arguments, structure: Structure) -> None:
    """A label's number means nothing, except as an index, a class, or to tell labels apart."""
    families = [s.family for s in structure.sites.values() if name in _observed_by(s)]
    classes = ("Bernoulli", "Categorical", *(("Ordered",) if ordered else ()))
    if families:
        allowed = all(family.startswith(classes) for family in families)
    else:
        dataflow = structure.dataflow
        allowed = (
            name not in arguments.arrays
            or name in dataflow.index_arguments | dataflow.self_compared
        )
    if not allowed:
        raise DataError(
            f"Argument {name!r} holds labels, not numbers, and the model computes with it. Labels "
            f"can index a site, as in effect[{name}], or be observed as classes (ordered ones "
            "from an ordered pandas categorical). Otherwise convert them to numbers yourself."
        )


def _observed_by(site: Any) -> frozenset[str]:
    return names(site.value_from, "argument") if site.role == "observed" else frozenset()


def _refuse_comparison(name: str, source: Source, arguments: Arguments) -> None:
    """Once a column is coded, `column == "label"` would be false in every row, silently."""
    compared = []

    class Watched(np.ndarray):
        def __eq__(self, other: Any) -> Any:
            compared.extend([other] if isinstance(other, str) else [])
            return np.asarray(self) == other

        def __ne__(self, other: Any) -> Any:
            return ~(self == other)

    def run(arrays: dict[str, Any]) -> None:
        others = {key: array for key, array in arrays.items() if key != name}
        watched = {name: arguments.values[name].view(Watched)}
        discover_layout(source.function, replace(arguments, arrays=others).updated(watched))

    # The model ran with a traced array, and need not with a NumPy one.
    with suppress(Exception), tracing(np.dtype(source.dtype or "float64")):
        jax.eval_shape(run, arguments.arrays)
    if compared:
        raise DataError(
            f"The model sees argument {name!r} as group numbers, so it cannot compare it with "
            f"{compared[0]!r}. Pass that comparison as an argument of its own."
        )


def require_plates(source: Source, structure: Structure) -> None:
    """Refuse `coords` that do not label the members of a plate, or of a site's axis."""
    sites = structure.sites
    plates = {plate: size for site in sites.values() for plate, size in site.plates.items()}
    axes = {
        f"{name}_dim_{axis}": size
        for name, site in sites.items()
        for axis, size in enumerate(site.shape)
    }
    for name, labels in source.coords.items():
        size = {**axes, **plates}.get(name)
        if size is None:
            raise DataError(
                f"coords= names {name!r}, which is not one of the model's plates "
                f"({', '.join(map(repr, plates)) or 'it has none'}). Name a plate, or a site's "
                f"axis as in {next(iter(axes), 'beta_dim_0')!r}."
            )
        if size != len(labels):
            raise DataError(
                f"coords= gives {len(labels)} labels for {name!r}, which has {size} members. "
                "Give one for each."
            )


def coded_like_training(
    source: Source, structure: Structure, untraced: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """New data with the fit's group numbers. New labels follow the known ones, in their order."""
    defaults = {name: each.default for name, each in parameters(source.function).items()}
    training, coded = {**defaults, **source.values}, {}
    observed = frozenset().union(*map(_observed_by, structure.sites.values()))
    has_more_groups = any(_has_grown(training.get(n), v, structure) for n, v in given.items())
    for name, labels in source.categories.items():
        value = given.get(name)
        value = [value] if value is not None and not np.ndim(value) else value
        is_plain = _categorical(value) is None and is_numbers(as_numbers(value))
        if value is None or (is_plain and _are_codes(name, value, labels, name in observed)):
            continue
        if name in observed and is_text(labels):
            # Predictions never read a target; where it is scored, -1 is refused as no class.
            given = {**given, name: np.asarray(value, object).astype(str)}
            coded[name] = labels
            continue
        codes = _codes(name, value, labels)
        unseen = set(map(_plain, np.asarray(value, object)[codes < 0]))
        new = [label for label in _labels(name, value, {}) if label in unseen] if unseen else []
        # A model that reads the column with NumPy may count the groups itself.
        may_grow = name in untraced or (
            has_more_groups and name in structure.dataflow.index_arguments
        )
        if new and not may_grow:
            raise DataError(
                f"Argument {name!r} has the label {new[0]!r}, which the fit did not see; it saw "
                f"{', '.join(map(repr, labels[:8]))}{' and others' * (len(labels) > 8)}. If it is "
                "a new group, also pass the larger number of groups, "
                f"{len(labels) + len(new)}, or list it among the categories when fitting."
            )
        given, coded[name] = {**given, name: value}, labels + new
    values = _in_order_of(given, {**source.categories, **coded})
    return values | {name: _codes(name, values[name], labels) for name, labels in coded.items()}


def with_labels(source: Source) -> dict[str, Any]:
    """The fit's arguments with labels in place of their numbers, to be read as new data is."""
    import pandas

    values = dict(source.values)
    for name, labels in source.categories.items():
        codes = values[name]
        is_column = codes.ndim == 1 and codes.min() >= 0
        labelled = np.array(labels, object)[codes]
        values[name] = pandas.Categorical.from_codes(codes, labels) if is_column else labelled
    return values


def _has_grown(old: Any, new: Any, structure: Structure) -> bool:
    """Whether a count, or an array that describes groups, is larger than in the fit."""
    if isinstance(old, np.ndarray) and old.ndim and np.ndim(new):
        old, new = len(old), len(new)
    return type(old) is int and isinstance(new, Integral) and int(new) > old != structure.num_rows


def _are_codes(name: str, value: Any, labels: list[Any], is_observed: bool) -> bool:
    """Whether plain numbers are group numbers. They may be labels, if those look like numbers."""
    import pandas

    numbers = pandas.to_numeric(pandas.Series(labels, dtype=object), errors="coerce").astype(float)
    if numbers.isna().all() or np.array_equal(numbers, range(len(labels))):
        return True
    if (is_text(labels) and not is_observed) or (
        not is_text(labels) and np.isin(value, range(len(labels))).all()
    ):
        raise DataError(
            f"Argument {name!r} had labels such as {labels[0]!r} in the fit, and these numbers "
            "could be either labels or their codes. Pass the labels as they were in the fit: as "
            "text, or as a pandas.Categorical."
        )
    return False
