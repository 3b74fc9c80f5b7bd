"""From a study file's entries to methods, models and the data of each split."""

import copy
import dataclasses
import inspect
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from bayesuq._errors import BayesuqError, DataError
from bayesuq._methods.base import Method
from bayesuq._methods.registry import resolve_method
from bayesuq._model.arguments import Model, is_frame
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._seeds import derive_key
from bayesuq._studies.digests import digest
from bayesuq._studies.schema import (
    DatasetEntry,
    MethodEntry,
    ModelEntry,
    StudyFile,
    choose,
    plain,
    respell,
    under,
)
from bayesuq._studies.trainer import Trainer
from bayesuq._studies.user_code import UserCode, importing, load_code, locate, names_code
from bayesuq._tabular.glm import GLM, glm_for
from bayesuq._tabular.mlp import MLP
from bayesuq._tabular.preparing import READY_MODELS, prepare
from bayesuq._tabular.reading import BUNDLED, read_table
from bayesuq._tabular.table import Table, listing
from bayesuq._tabular.user_model import describe_failure
from bayesuq._workbench.held_out import is_series

_PARTS = ("train", "test", "calibration", "reference", "target_scale")


@dataclass(frozen=True)
class StudyMethod:
    """A method, its settings as text, and the user's code that it holds."""

    method: Method | Trainer
    description: str
    sources: list[UserCode]


@dataclass(frozen=True)
class StudyModel:
    """`kind` is glm, mlp, or the name of the function in `source`. `options` are `fit`'s."""

    kind: str
    settings: dict[str, Any]
    source: UserCode | None
    options: dict[str, Any]


@dataclass(frozen=True)
class Split:
    """A model with its arguments for one split; the fields after `model` are a loader's keys."""

    model: Model
    train: Any
    test: Any = None
    calibration: Any = None
    reference: Mapping[str, np.ndarray] | None = None
    target_scale: float = 1.0
    notes: list[str] = field(default_factory=list)


def method_kind(label: str, entry: MethodEntry, folder: Path) -> tuple[Any, list[UserCode]]:
    """The entry's subclass of `Method`, or a `Trainer`'s function; and the user's code for it."""
    with under(f"methods.{label}"):
        if not names_code(entry.method):
            return _named_method(entry.method, is_label=entry.method == label), []
        source = load_code(entry.method, folder)
        return source.value, [source]


def read_method(label: str, entry: MethodEntry, folder: Path) -> StudyMethod:
    key, (kind, sources) = f"methods.{label}", method_kind(label, entry, folder)
    given = typed_settings(kind, entry.settings, key)
    settings = dict(given)
    for name in (name for name, value in given.items() if names_code(value)):
        with under(f"{key}.{name}"):
            sources.append(load_code(given[name], folder))
        settings[name], given[name] = sources[-1].value, Path(given[name]).name
    with under(key):
        try:
            is_method = isinstance(kind, type) and issubclass(kind, Method)
            method = kind(**settings) if is_method else Trainer(kind, settings)
        except (TypeError, ValueError) as error:
            raise DataError(str(error)) from error
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(kind).parameters.items()
        if isinstance(parameter.default, int | float | str | None)
    }
    listed = ", ".join(f"{name}={value!r}" for name, value in (defaults | given).items())
    return StudyMethod(method, f"{kind.__name__}({listed})", sources)


def _named_method(name: str, *, is_label: bool) -> type[Method]:
    try:
        return type(resolve_method(plain(name)))
    except DataError as error:
        hint = ' If this is your label, add which method it is, as in method = "nuts".'
        raise DataError(f"{error}{hint * is_label}") from None


def read_model(label: str, entry: ModelEntry, folder: Path) -> StudyModel:
    key, given = f"models.{label}", dict(entry.settings)
    options: dict[str, Any] = {"target": entry.target, "rows": entry.rows}
    with under(key):
        source = load_code(entry.model, folder) if names_code(entry.model) else None
        taken = inspect.signature(source.value).parameters if source else {}
        # A model's own argument of this name comes first.
        for name in [name for name in given if plain(name) == "network" and name not in taken]:
            options["network"] = given.pop(name)
        if source:
            digest(settings := respell(given, taken, "setting"))
            return StudyModel(locate(entry.model, folder)[1], settings, source, options)
        kind = choose(entry.model, [*READY_MODELS, "file.py:function"], "model")
        if kind == "glm":
            given = respell(given, ["likelihood"], "setting")
            settings = given and {"likelihood": _likelihood(given["likelihood"])}
    if kind == "mlp":
        settings = typed_settings(MLP, given, key)
        with under(key):
            MLP(**settings)
    return StudyModel(kind, settings, None, options)


def _likelihood(name: Any) -> str:
    choices = typing.get_args(typing.get_type_hints(GLM)["likelihood"])
    return choose(str(name), choices, "likelihood")


def typed_settings(kind: Any, given: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Settings checked against their annotations. TOML has lists, but no tuples."""
    with under(key):
        settings = respell(given, inspect.signature(kind).parameters, "setting")
    is_typed = dataclasses.is_dataclass(kind) or inspect.isfunction(kind)
    try:
        hints = typing.get_type_hints(kind) if is_typed else {}
    except NameError:  # The user's class may name types that only a type checker imports.
        hints = {}
    config = ConfigDict(arbitrary_types_allowed=True)
    for name, value in settings.items():
        if name not in hints or names_code(value):
            continue
        adapter = TypeAdapter(list[hints[name]], config=config)  # type: ignore[valid-type]
        other = tuple(value) if isinstance(value, list) else value
        errors = []
        for spelling in (value, plain(value) if isinstance(value, str) else other):
            try:
                (settings[name],) = adapter.validate_python([spelling], strict=True)
                break
            except ValidationError as error:
                errors.append(error.errors()[0]["msg"])
        else:
            raise DataError(f"{key}.{name}: {errors[-1]}; got {value!r}.")
    return settings


def _with_constants(arguments: Any, constants: Mapping[str, Any]) -> dict[str, Any]:
    if both := [name for name in constants if name in arguments]:
        raise DataError(
            f"The model's argument {listing(both)} is both set under [models] and given by the "
            "data. Remove the setting, or rename the argument."
        )
    return {**arguments, **constants}


def _is_series(model: StudyModel, train: Any) -> bool:
    assert model.source is not None
    try:
        return is_series(bind(read_source(model.source.value, train, **model.options)))
    except BayesuqError:  # It is raised again, under the model's key.
        return False


class TableData:
    """A data set in a file or bundled, split and encoded as the command does."""

    def __init__(self, entry: DatasetEntry, study: StudyFile, folder: Path) -> None:
        assert entry.file is not None
        path = folder / Path(entry.file).expanduser()
        if not path.is_file() and not path.suffix:
            name = choose(entry.file, BUNDLED, "file or bundled data set")
        elif path.is_file():
            name = str(path)
        else:
            raise DataError(
                f"There is no file {entry.file!r}. Paths start at the study file's folder."
            )
        self.description = path.name
        self._target = entry.target or BUNDLED.get(name, "")
        sheet = None if entry.sheet is None else str(entry.sheet)
        expected = [self._target] if self._target else []
        table = read_table(name, expected, encoding=entry.encoding, sheet=sheet)
        if not self._target:
            raise DataError(f"Name the column to predict with target: {listing(table.cells)}.")
        spelling = {"decimal": entry.decimal, "date_order": entry.date_order}
        table.given = {name: choice for name, choice in spelling.items() if choice}
        table.source = path.name
        self._table: Table = table
        self._entry, self._seed = entry, study.seed
        self._test, self._calibration = (
            getattr(study if getattr(entry, name) is None else entry, name)
            for name in ("test_fraction", "calibration_fraction")
        )

    def split(self, model: StudyModel, number: int) -> Split:
        entry, table = self._entry, replace(self._table, notes=list(self._table.notes))
        likelihood = None if model.source else entry.likelihood
        if model.kind == "glm" and not model.source:
            likelihood = model.settings.get("likelihood", likelihood)
        options: dict[str, Any] = {
            "likelihood": likelihood,
            "ignore": entry.ignore,
            "categorical": entry.categorical,
            "missing": entry.missing,
            "test_fraction": self._test,
            # Without test rows there is nothing for conformal regions to be measured on.
            "calibration_fraction": self._calibration if self._test else 0.0,
            "seed": int(derive_key(self._seed, "split", number)[0]),
        }
        if model.source:
            with importing(model.source.path):
                name = f"{model.source.path}:{model.kind}"
                prepared = prepare(table, self._target, model=name, **options)
                function, constants = model.source.value, model.settings
                if _is_series(model, _with_constants(prepared.parts["training"], constants)):
                    prepared = prepare(table, self._target, model=name, in_order=True, **options)
        else:
            prepared = prepare(table, self._target, model=model.kind, **options)
            function, constants = prepared.model, {}
            if isinstance(function, MLP):
                function = replace(function, **model.settings)
        parts = {name: _with_constants(part, constants) for name, part in prepared.parts.items()}
        notes = [*prepared.description, *table.notes]
        notes = [note.replace("; --likelihood sets another", "") for note in notes]
        return Split(
            function, parts["training"], parts.get("test"), parts.get("calibration"), notes=notes
        )


class LoadedData:
    """A data set from the user's function of the split's number."""

    def __init__(self, entry: DatasetEntry, folder: Path) -> None:
        assert entry.loader is not None
        self.source, self._entry = load_code(entry.loader, folder), entry
        arguments = "".join(f", {name}={value!r}" for name, value in entry.arguments.items())
        self.description = f"{Path(entry.loader).name}(split{arguments})"
        self._loaded: dict[int, dict[str, Any]] = {}

    def split(self, model: StudyModel, number: int) -> Split:
        if number not in self._loaded:
            self._loaded[number] = self._load(number)
        parts = self._loaded[number]
        train = parts["train"]
        if model.source:
            train = _with_constants(train, model.settings) if model.settings else train
            return replace(Split(model.source.value, **parts), train=train)
        if not {"x", "y"} <= set(train):
            raise DataError(f"{model.kind} needs the arguments x and y; got {listing(train)}.")
        y, likelihood = np.asarray(train["y"]), self._entry.likelihood
        if model.kind == "mlp":
            if likelihood in ("poisson", "negative-binomial"):
                raise DataError("mlp has no count likelihood; use glm.")
            classes: dict[str, Any] = (
                {"num_classes": int(y.max()) + 1} if likelihood not in (None, "normal") else {}
            )
            return Split(MLP(**classes | model.settings), **parts)
        if not (likelihood := model.settings.get("likelihood", likelihood)):
            raise DataError('glm needs a likelihood for a loader\'s data: likelihood = "normal".')
        return Split(glm_for(likelihood, y), **parts)

    def _load(self, number: int) -> dict[str, Any]:
        try:
            parts = self.source.value(number, **self._entry.arguments)
        except BayesuqError:
            raise
        except (Exception, SystemExit) as error:
            raise DataError(
                f"The loader failed on split {number}: {describe_failure(error, self.source.path)}"
            ) from error
        if not (isinstance(parts, Mapping) and "train" in (plain(str(key)) for key in parts)):
            raise DataError(
                'The loader must return {"train": arguments, "test": arguments}; got '
                f"{listing(parts) if isinstance(parts, Mapping) else type(parts).__name__}."
            )
        parts = respell(parts, _PARTS, "part of a loader's result")
        if not (isinstance(parts["train"], Mapping) or is_frame(parts["train"])):
            raise DataError("The loader's train must be the model's arguments by name.")
        scale = parts.get("target_scale", 1.0)
        if not (isinstance(scale, Real) and 0 < float(scale) < np.inf):
            raise DataError(f"The loader's target_scale must be a positive number; got {scale!r}.")
        if not isinstance(parts.get("reference", {}), Mapping | None):
            raise DataError("The loader's reference must be draws by site, each (draws, ...).")
        # A loader may refill the same arrays for the next split.
        return copy.deepcopy(parts) | {"target_scale": float(scale)}
