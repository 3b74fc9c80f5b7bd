"""A user's data as a model's arguments: arrays that are traced, and values that are static."""

import difflib
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Any, Self, TypeGuard

import jax
import numpy as np

from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._model.indexes import require_one_index
from bayesuq._model.layers import Mode
from bayesuq._runtime.code_hash import digest

Model = Callable[..., Any]
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# The `buffers` of the arguments that a model is being called with. A guide may be the caller.
current_buffers: ContextVar[Any] = ContextVar("buffers", default=None)


@dataclass(frozen=True, eq=False)
class Static:
    """What compiled code is specialised on.

    Attributes:
        values: Arguments that the model sees as they are.
        positional: The names of the model's positional-only parameters.
        plates: Sizes to impose on plates, by name, whatever size the model declares.
        gaps: The sites with missing values: observed ones that hold NaN, and imputed ones.
        mode: How dropout and normalisation layers run.
        carried: The tags of the values without a prior that have a place in the position.
        without_noise: Whether random keys give one constant, so that rows can be compared.
        identities: Each value with what tells it from another, as it was when it was given.
    """

    values: Mapping[str, Any]
    positional: tuple[str, ...] = ()
    plates: Mapping[str, int] = field(default_factory=dict)
    gaps: tuple[str, ...] = ()
    mode: Mode = None
    carried: tuple[str, ...] = ()
    without_noise: bool = False
    identities: Mapping[str, tuple[Any, Hashable]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        identities = {}
        for name, value in self.values.items():
            known = self.identities.get(name)
            identities[name] = known if known and known[0] is value else (value, _identify(value))
        object.__setattr__(self, "identities", identities)

    @cached_property
    def _key(self) -> Hashable:
        values = tuple((name, self.identities[name][1]) for name in sorted(self.values))
        running = self.mode, self.carried, self.without_noise
        return values, self.positional, tuple(sorted(self.plates.items())), self.gaps, running

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _identify(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return type(value), tuple(_identify(item) for item in value)
    if value is None or isinstance(value, int | float | str):
        return type(value).__name__, repr(value)
    # An object may have been changed in place, and a model may ask which object it is.
    return None if isinstance(value, np.ndarray) else id(value), digest(value).text


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Arguments:
    """A model's arguments, as a pytree. An entry of a dict argument is named `argument.key`.

    `buffers` is a ready model's own data, such as its standardisation or its frozen weights:
    traced, so that compiled code serves others. `seed` is the source of a training step's noise.
    """

    arrays: dict[str, Any]
    static: Static = field(metadata={"static": True})
    buffers: Any = None
    seed: Any = None

    @property
    def values(self) -> dict[str, Any]:
        return {**self.static.values, **self.arrays}

    def call(self, function: Model) -> Any:
        """Call a model, or a guide, with these arguments."""
        keywords = nest({name: widened(value) for name, value in self.values.items()})
        positional = [keywords.pop(name) for name in self.static.positional if name in keywords]
        token = current_buffers.set(self.buffers)
        try:
            return function(*positional, **keywords)
        finally:
            current_buffers.reset(token)

    def updated(self, values: Mapping[str, Any], plates: Mapping[str, int] | None = None) -> Self:
        """Replace some arguments; each stays traced or static as it was."""
        arrays = {name: values.get(name, old) for name, old in self.arrays.items()}
        fixed = {name: value for name, value in values.items() if name not in arrays}
        static = replace(
            self.static,
            values={**self.static.values, **fixed},
            plates=self.static.plates if plates is None else plates,
            identities={n: kept for n, kept in self.static.identities.items() if n not in fixed},
        )
        return replace(self, arrays=arrays, static=static)


@singledispatch
def buffers_of(model: Any, values: Mapping[str, Any]) -> Any:
    """The standardisation that a ready model takes from its training rows. They register here."""
    return None


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Put the entries of dict arguments back into their dicts."""
    nested: dict[str, Any] = {}
    for name, value in values.items():
        outer, dot, inner = name.partition(".")
        if dot:
            nested.setdefault(outer, {})[inner] = value
        else:
            nested[name] = value
    return nested


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def parameters(model: Model) -> Mapping[str, inspect.Parameter]:
    if not callable(model):
        raise UnsupportedModelError(
            f"The model must be a function, not a {type(model).__name__}. "
            "Pass the function itself, then its data: bq.fit(model, data)."
        )
    return inspect.signature(model).parameters


def select(model: Model, data: Any) -> tuple[dict[str, Any], list[str]]:
    """The entries of `data` that the model takes, and the names of those that it does not."""
    signature = parameters(model)
    if data is None:
        data = {}
    if is_frame(data):
        repeated = data.columns[data.columns.duplicated()].intersection(list(signature))
        if len(repeated):
            raise DataError(f"The table has two columns named {repeated[0]!r}; rename one.")
    elif not isinstance(data, Mapping):
        raise DataError(
            "Data must be a DataFrame or a dict of the model's arguments by name "
            f"({', '.join(signature)}), not a {type(data).__name__}."
        )
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.values())
    chosen, ignored = {}, []
    for name in data:
        value = data[name]
        if name not in signature and not (takes_any and str(name).isidentifier()):
            ignored.append(str(name))
        elif type(value) is dict and value and all(isinstance(key, str) for key in value):
            chosen.update({f"{name}.{key}": entry for key, entry in value.items()})
        else:
            chosen[name] = value
    if not is_frame(data):
        require_one_index(chosen)
    return chosen, ignored


def require_complete(model: Model, chosen: Mapping[str, Any], ignored: list[str]) -> None:
    """Refuse data that lacks an argument, or that seems to misspell an optional one."""
    given = nest(chosen)
    for name, parameter in parameters(model).items():
        if name in given or parameter.kind not in (*_NAMED, parameter.POSITIONAL_ONLY):
            continue
        refuse_misspelling(name, ignored)
        if parameter.default is parameter.empty:
            present = ", ".join([*given, *ignored][:20]) or "nothing"
            raise DataError(
                f"The model's argument {name!r} is not in the data, which holds {present}. "
                "Add it under that name."
            )


def refuse_misspelling(name: str, ignored: list[str]) -> None:
    folded = {entry.strip().casefold(): entry for entry in ignored}
    for match in difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.85):
        raise DataError(
            f"The data has {folded[match]!r}, but the model's argument is {name!r}. "
            "Rename it, or leave it out if it is something else."
        )


def as_numbers(value: Any) -> Any:
    """An array-like of numbers as a NumPy array of its own; anything else as it is."""
    if isinstance(value, np.generic):
        return value.item()
    if not (hasattr(value, "__array__") or isinstance(value, list | tuple | range)):
        return value
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        array = np.array(value)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            array = _from_objects(array)
    except (TypeError, ValueError):
        return value
    if is_images(array):
        return array
    # Narrow integers would overflow in the model's arithmetic.
    widest = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}.get(array.dtype.kind)
    return value if widest is None else array.astype(widest, copy=False)


def _from_objects(array: np.ndarray) -> np.ndarray:
    import pandas

    array = np.array(np.where(pandas.isna(array), np.nan, array).tolist())
    return array.astype(float) if array.dtype == object else array


def is_images(value: Any) -> bool:
    """Whether it holds bytes, which stay bytes until the model reads them."""
    return getattr(value, "dtype", None) == np.dtype(np.uint8) and value.ndim > 1


def widened(value: Any) -> Any:
    """Bytes would overflow in the model's arithmetic."""
    return value.astype(int) if is_images(value) else value


def is_numbers(value: Any) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def refuse_non_finite(values: Mapping[str, Any], *, allow_infinite: bool = False) -> None:
    for name, value in values.items():
        if not (is_numbers(value) or isinstance(value, float)):
            continue
        bad = np.isnan(value) if allow_infinite else ~np.isfinite(value)
        if bad.any():
            first = tuple(np.argwhere(bad)[0])
            place = f" in row {first[0]} (counting from 0; {bad.sum()} in all)" if first else ""
            raise DataError(
                f"Argument {name!r} is {np.asarray(value)[first]}{place}. Drop or impute such "
                "rows, or mask them in the model; for outcomes that it reads again, with obs_mask."
            )


def describe(values: Mapping[str, Any]) -> str:
    """The arguments' shapes and types, for a message."""

    def one(value: Any) -> str:
        if is_numbers(value):
            return f"{value.dtype}{list(value.shape)}"
        if hasattr(value, "__array__") or isinstance(value, list):
            return "not numbers (code text, dates and categories as numbers, from 0)"
        return repr(value)[:40]

    return ", ".join(f"{name}: {one(value)}" for name, value in values.items()) or "none"
