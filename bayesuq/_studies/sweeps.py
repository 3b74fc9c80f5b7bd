"""Entries whose settings are lists of values to try, as one entry for each combination."""

from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from bayesuq._errors import DataError
from bayesuq._studies.entries import method_kind, typed_settings
from bayesuq._studies.schema import MethodEntry, ModelEntry, StudyFile, plain
from bayesuq._tabular.mlp import MLP

Entry = TypeVar("Entry", MethodEntry, ModelEntry)


def expanded(file: StudyFile, folder: Path) -> StudyFile:
    """The study with its sweeps written out. A sweep's label in a data set means all of it."""
    methods = _each(file.methods, lambda label, entry: method_kind(label, entry, folder)[0])
    models = _each(file.models, lambda _, entry: MLP if plain(entry.model) == "mlp" else None)

    def labels(given: list[str] | None, sweeps: Mapping[str, Mapping[str, Any]]) -> Any:
        known = {plain(label): list(entries) for label, entries in sweeps.items()}
        return given and [each for label in given for each in known.get(plain(label), [label])]

    if labels([file.reference or ""], methods)[1:]:
        raise DataError(f"reference: {file.reference!r} has a list of settings. Give it just one.")
    datasets = {
        label: entry.model_copy(
            update={
                "methods": labels(entry.methods, methods),
                "models": labels(entry.models, models),
            }
        )
        for label, entry in file.datasets.items()
    }
    update = {"methods": _flat("methods", methods), "models": _flat("models", models)}
    return file.model_copy(update=update | {"datasets": datasets})


def _each(
    entries: Mapping[str, Entry], kind_of: Callable[[str, Entry], Any]
) -> dict[str, dict[str, Entry]]:
    found: dict[str, dict[str, Entry]] = {}
    for label, entry in entries.items():
        lists = {name: value for name, value in entry.settings.items() if isinstance(value, list)}
        kind = kind_of(label, entry) if lists else None
        swept = {name: value for name, value in lists.items() if _is_sweep(kind, name, value)}
        found[label] = {}
        for values in product(*swept.values()):
            chosen: dict[str, Any] = dict(zip(swept, values, strict=True))
            own = ", ".join([label, *(f"{name}={value}" for name, value in chosen.items())])
            found[label][own] = entry.model_copy(update=chosen)
    return found


def _is_sweep(kind: Any, name: str, values: list[Any]) -> bool:
    """Whether a setting's declared type takes one of the values, and not their list."""

    def takes(value: Any) -> bool:
        try:
            typed_settings(kind, {name: value}, "")
        except DataError:
            return False
        return True

    return kind is not None and not takes(values) and any(map(takes, values))


def _flat(key: str, sweeps: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for entries in sweeps.values():
        if both := sorted(entries.keys() & flat.keys()):
            raise DataError(f"{key}: The label {both[0]!r} is repeated. Give each its own.")
        flat |= entries
    return flat
