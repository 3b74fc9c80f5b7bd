"""A hash of a Python value, with the user's code in it and all that this code reads.

A traced program shows most of what a model computes. This covers the rest: callbacks, rules for
derivatives, the methods of a user's distribution, and objects that are passed as settings.
Installed libraries are taken not to change while a process runs.
"""

import copyreg
import dataclasses
import dis
import hashlib
import re
import sys
import sysconfig
import weakref
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple
from uuid import uuid4

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from bayesuq._runtime.programs import forget_traces

_ATOMS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_IMMUTABLE = (type, ModuleType, tuple, frozenset, CodeType, PyTreeDef, jax.Array, np.generic)
_LIBRARY_ROOTS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1] / "_"), "<frozen ")
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_last_seen: weakref.WeakKeyDictionary[FunctionType, str] = weakref.WeakKeyDictionary()


class Digest(NamedTuple):
    text: str
    has_user_code: bool


def digest(value: Any, *, identities: bool = False) -> Digest:
    """Hash a value by its content; with `identities`, also by which mutable objects hold that."""
    walk = _Walk(identities)
    try:
        return Digest(walk.hash(value), walk.has_user_code)
    except RecursionError:
        return Digest(uuid4().hex, True)


def notice_changes(*code: Any) -> None:
    """Call this before tracing `code`.

    JAX keeps the traces of functions that were given to `jit`, `scan` or `cond`, one for each
    shape, and does not see that a global has changed since.
    """
    walk = _Walk(identities=False)
    try:
        walk.hash(code)
    except RecursionError:
        forget_traces()
    if any(_last_seen.get(function, text) != text for function, text in walk.functions.items()):
        forget_traces()
    _last_seen.update(walk.functions)


def code_in(settings: Any) -> str | None:
    """A key for the user's functions, such as `augment`, among the settings of a program."""
    found = digest(settings)
    if not found.has_user_code:
        return None
    notice_changes(settings)
    return found.text


class _Walk:
    def __init__(self, identities: bool) -> None:
        self.has_user_code = False
        self.functions: dict[FunctionType, str] = {}
        self._identities = identities
        # Holding each value keeps its id from being reused.
        self._seen: dict[int, tuple[str, Any]] = {}

    def hash(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = f"cycle {type(value).__name__}", value
            total = hashlib.sha256(type(value).__name__.encode())
            if isinstance(value, np.ndarray) and not value.dtype.hasobject:
                total.update(np.asarray(value).tobytes())
            for part in self._parts(value):
                total.update(self.hash(part).encode("utf-8", "replace") + b",")
            self._seen[id(value)] = total.hexdigest(), value
            if isinstance(value, FunctionType) and not _is_library(value):
                self.functions[value] = total.hexdigest()
        return self._seen[id(value)][0]

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if self._identities and _is_mutable(value):
            yield id(value)
        if kind in (list, tuple):
            yield from [repr(value)] if _ATOMS.issuperset(map(type, value)) else value
        elif kind in (dict, MappingProxyType):
            yield from (part for item in list(value.items()) for part in item)
        elif kind in (set, frozenset):
            yield from sorted(map(self.hash, value))
        elif kind is np.ndarray:
            yield from (value.shape, str(value.dtype), *(value.flat if value.dtype == "O" else ()))
        elif isinstance(value, jax.core.Tracer | weakref.ref):
            return
        elif isinstance(value, jax.Array):
            yield None if value.is_deleted() else as_numpy(value)
        elif kind is CodeType:
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif kind is FunctionType:
            yield from self._function(value)
        elif isinstance(value, type | ModuleType):
            yield from self._namespace(value)
        else:
            yield kind
            yield from _state(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        # A library's decorator holds the user's function in its closure.
        read = [_content(cell) for cell in function.__closure__ or ()]
        if _is_library(function):
            yield from (function.__module__, function.__code__.co_qualname, *read)
            return
        self.has_user_code = True
        loaded, imported, names = _names(function.__code__)
        read += [function.__globals__.get(name) for name in loaded]
        read += [sys.modules.get(name) for name in imported if not _is_library_module(name)]
        yield from (function.__code__, function.__defaults__ or ())
        yield from (*(function.__kwdefaults__ or {}).values(), *vars(function).values())
        yield id(function.__globals__) if self._identities else None
        entered: set[ModuleType] = set()
        for value in read:
            if not isinstance(value, ModuleType) or _is_library(value):
                yield value
            elif value not in entered:
                entered.add(value)
                read += [vars(value)[name] for name in names if name in vars(value)]

    def _namespace(self, owner: type | ModuleType) -> Iterator[Any]:
        yield getattr(owner, "__qualname__", owner.__name__)
        if _is_library(owner):
            yield getattr(owner, "__module__", None)
            return
        self.has_user_code = True
        yield getattr(owner, "__bases__", None)
        for name, member in list(vars(owner).items()):
            # Python adds entries such as `__slotnames__` as a class is used.
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                yield from (name, member)


def as_numpy(array: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def _state(value: Any) -> Iterator[Any]:
    """What an object holds: all that pickling it would save, where that can be had."""
    kind = type(value)
    if isinstance(value, property | cached_property):
        yield value.fget if isinstance(value, property) else value.func
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, PyTreeDef):
        yield str(value)
    elif kind.__name__ in ("PjitFunction", "_lru_cache_wrapper"):
        yield value.__wrapped__
    elif dataclasses.is_dataclass(value) and kind.__module__.startswith(("bayesuq.", "jax.")):
        yield from (getattr(value, part.name) for part in dataclasses.fields(value) if part.compare)
    else:
        try:
            reduce = copyreg.dispatch_table.get(kind, lambda it: it.__reduce_ex__(4))
            recipe = reduce(value)
        except Exception:
            recipe = (getattr(value, "__dict__", None) or id(value),)
        for part in [recipe] if isinstance(recipe, str) else recipe:
            if isinstance(part, Iterator | tuple):
                yield from part
            else:
                yield from (*part, *part.values()) if type(part) is dict else (part,)


def _is_mutable(value: Any) -> bool:
    """Whether a change to it would reach code that holds it. Wrappers are made afresh each time."""
    if isinstance(value, _IMMUTABLE):
        return False
    return not (callable(value) and _is_library(type(value)))


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals that code loads, the modules that it imports, and all its names."""
    steps = list(dis.get_instructions(code))
    loaded = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    found = loaded, imported, list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for own, more in zip(found, _names(inner), strict=True):
                own += more
    return found


def _is_library(thing: FunctionType | type | ModuleType) -> bool:
    if isinstance(thing, FunctionType):
        return _is_library_file(thing.__code__.co_filename)
    if isinstance(thing, ModuleType):
        return _is_library_module(thing.__name__)
    return _is_library_module(thing.__module__)


def _is_library_module(name: str) -> bool:
    package = str(name).partition(".")[0]
    if package == "bayesuq" or package in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(name) or sys.modules.get(package), "__file__", None)
    return _is_library_file(file or "")


@lru_cache(maxsize=4096)
def _is_library_file(path: str) -> bool:
    if path.startswith(_LIBRARY_ROOTS) or _INSTALLED.search(path):
        return True
    return any(map(_is_from_wheel, Path(path).parents))


@lru_cache(maxsize=1024)
def _is_from_wheel(folder: Path) -> bool:
    """As after `pip install --target`, which leaves the wheel's record beside the package."""
    records = f"{folder.name}-*.dist-info/RECORD"
    return folder.name.isidentifier() and any(folder.parent.glob(records))
