"""The study file's keys and their types. Every mistake is reported under its key."""

import difflib
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from bayesuq._errors import BayesuqError, DataError
from bayesuq._tabular.glm import Likelihood
from bayesuq._tabular.table import listing

Item = TypeVar("Item")
# What NumPyro, PyMC and Stan call our settings.
_OTHER_WORDS = {
    **dict.fromkeys(("num_samples", "draws", "iter_sampling"), "num_draws"),
    **dict.fromkeys(("tune", "iter_warmup"), "num_warmup"),
}


def plain(name: str) -> str:
    """A name without what people vary: letter case, and spaces or hyphens for underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def choose(name: str, choices: Collection[str], what: str) -> str:
    """The choice that `name` means."""
    spelt = {plain(choice): choice for choice in choices}
    if plain(name) in spelt:
        return spelt[plain(name)]
    close = difflib.get_close_matches(_OTHER_WORDS.get(plain(name), plain(name)), spelt, 1)
    hint = f" Did you mean {spelt[close[0]]!r}?" if close else ""
    if not hint and what in ("key", "setting") and plain(name) in StudyFile.model_fields:
        hint = " A key of the whole study goes above the first [table]."
    raise DataError(
        f"There is no {what} {name!r}.{hint} The choices: {listing(choices, 40) or 'none'}."
    )


def respell(given: Mapping[str, Any], keys: Collection[str], what: str) -> dict[str, Any]:
    """`given` under the spelling of `keys`."""
    respelt = {}
    for name, value in given.items():
        if (key := choose(name, keys, what)) in respelt:
            raise DataError(f"{key!r} is given twice. Remove one.")
        respelt[key] = value
    return respelt


@contextmanager
def under(key: str) -> Iterator[None]:
    """Put a key in front of the errors raised inside."""
    try:
        yield
    except ValidationError as error:
        raise DataError(explain(error, key)) from None
    except BayesuqError as error:
        # The readers speak of the command's options, which are keys here.
        text = re.sub(r"(?<![\w-])--([a-z][a-z-]+)", lambda match: plain(match[1]), str(error))
        raise type(error)(f"{key}: {text}") from error


def explain(error: ValidationError, *prefix: str) -> str:
    found: dict[str, str] = {}
    for item in error.errors():
        key = ".".join(map(str, (*prefix, *item["loc"])))
        if item["type"] == "value_error":
            text = str(item["ctx"]["error"])
        elif item["type"] == "missing":
            text = "This key is needed. Add it."
        elif item["type"] in ("model_type", "dict_type"):
            text = f"Input should be a table; got {item['input']!r:.60}."
        else:
            text = f"{item['msg']}; got {item['input']!r:.60}."
        found.setdefault(key, f"{key}: {text}" if key else text)
    return " ".join(found.values())


def _word(value: Any) -> Any:
    return plain(value).replace("_", "-") if isinstance(value, str) else value


def _several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _runs(value: Any) -> list[int]:
    numbers = list(range(value)) if type(value) is int else value
    if not (
        isinstance(numbers, list)
        and numbers
        and all(type(number) is int and number >= 0 for number in numbers)
        and len(set(numbers)) == len(numbers)
    ):
        raise ValueError(
            f"Give a count, such as 5, or distinct numbers, such as [0, 3]; got {value!r}."
        )
    return numbers


def _labelled(kind: str) -> BeforeValidator:
    """Read a name, a list of names, or a table by label, as a table of tables."""

    def read(value: Any) -> dict[str, Any]:
        value = _several(value)
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            pairs = [(_label_for(name), name) for name in value]
        elif isinstance(value, dict):
            pairs = list(value.items())
        else:
            raise ValueError("Give a list of names, or a table with an entry for each label.")
        if not pairs:
            raise ValueError("Name at least one.")
        entries: dict[str, Any] = {}
        for label, entry in pairs:
            if not label.strip() or plain(label) in map(plain, entries):
                raise ValueError(f"The label {label!r} is empty or repeated. Give each its own.")
            if plain(label) in StudyFile.model_fields and not isinstance(entry, str | dict):
                raise ValueError(
                    f"{label!r} is for the whole study: it goes above the first [table]."
                )
            entry = {kind: entry} if isinstance(entry, str) else entry
            if isinstance(entry, dict) and not {kind, "loader"} & set(map(plain, entry)):
                entry = {kind: label, **entry}
            entries[label] = entry
        return entries

    return BeforeValidator(read)


def _label_for(name: str) -> str:
    """A listed name's label: a file's stem, or the function's name if that says more."""
    file, colon, function = name.strip().rpartition(".py:")
    if colon:
        return Path(file).name if function == "model" else function
    return Path(name.strip()).stem if "." in name else plain(name)


Word = Annotated[Item, BeforeValidator(_word)]
Names = Annotated[list[str], BeforeValidator(_several)]
Runs = Annotated[list[int], BeforeValidator(_runs)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class _Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if cls.model_config["extra"] == "forbid":
            return respell(given, cls.model_fields, "key")
        known = {name: value for name, value in given.items() if plain(name) in cls.model_fields}
        others = {name: value for name, value in given.items() if name not in known}
        return respell(known, cls.model_fields, "key") | others


class _OpenSection(_Section):
    """A section whose other keys are checked by whatever they are settings of."""

    model_config = ConfigDict(extra="allow")

    @property
    def settings(self) -> dict[str, Any]:
        return self.model_extra or {}


class ModelEntry(_OpenSection):
    model: str
    target: str | None = None
    rows: Names | None = None


class MethodEntry(_OpenSection):
    method: str


class PublishedEntry(_OpenSection):
    label: str
    source: str


class DatasetEntry(_Section):
    file: str | None = None
    loader: str | None = None
    arguments: dict[str, Any] = {}
    models: Annotated[Names, Field(min_length=1)] | None = None
    methods: Annotated[Names, Field(min_length=1)] | None = None
    reference: str | None = None
    splits: Runs | None = None
    likelihood: Word[Likelihood] | None = None
    groups: str | None = None
    target: str | None = None
    test_fraction: Fraction | None = None
    calibration_fraction: Fraction | None = None
    ignore: Names = []
    categorical: Names = []
    missing: Word[Literal["refuse", "drop", "fill"]] = "refuse"
    encoding: str = "utf-8"
    sheet: str | int | None = None
    decimal: Word[Literal["point", "comma"]] | None = None
    date_order: Word[Literal["day-first", "month-first"]] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> "DatasetEntry":
        shared = {"models", "methods", "reference", "splits", "likelihood", "groups"}
        for_loader = {"loader", "arguments"}
        given = self.model_fields_set - shared
        if misplaced := sorted(given - for_loader if self.loader else given & for_loader):
            owner = "a file, not a loader" if self.loader else "a loader, not a file"
            raise ValueError(f"{listing(misplaced)} is for {owner}. Remove it.")
        return self


class StudyFile(_Section):
    title: str = ""
    note: str = ""
    models: Annotated[dict[str, ModelEntry], _labelled("model")] = {"glm": ModelEntry(model="glm")}
    datasets: Annotated[dict[str, DatasetEntry], _labelled("file")]
    methods: Annotated[dict[str, MethodEntry], _labelled("method")]
    reference: str | None = None
    splits: Runs | None = None
    seeds: Runs | None = None
    seed: int = 0
    level: Annotated[float, Field(gt=0, lt=1)] = 0.9
    test_fraction: Fraction = 0.2
    calibration_fraction: Fraction = 0.2
    dtype: Word[Literal["float64", "float32"]] | None = None
    conformal_bayes: bool = False
    columns: Annotated[Names, Field(min_length=1)] | None = None
    published: list[PublishedEntry] = []

    @model_validator(mode="after")
    def _splits_or_seeds(self) -> "StudyFile":
        if self.seeds and (self.splits or any(entry.splits for entry in self.datasets.values())):
            raise ValueError(
                "seeds: Give splits, which vary the rows and the draws, or seeds, which vary the "
                "draws alone; not both."
            )
        return self


def read_study_file(path: Path) -> tuple[str, StudyFile]:
    """The file's text, and what it says."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = tomllib.loads(text)
    except OSError as error:
        raise DataError(f"Cannot read the study file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise DataError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes around it, true and "
            "false are in lower case, and a path needs / between its folders."
        ) from error
    try:
        return text, StudyFile.model_validate(content)
    except ValidationError as error:
        raise DataError(explain(error)) from None
