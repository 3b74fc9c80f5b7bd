"""A model from the user's file, and which column each of its arguments means."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from bayesuq._errors import BayesuqError, DataError
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import bind
from bayesuq._model.source import read_source
from bayesuq._tabular.columns import parse
from bayesuq._tabular.encoder import Encoder
from bayesuq._tabular.table import Table, fold, listing

_TARGETS = ("y", "Y", "obs", "target")
_MATRICES = ("x", "X", "features", "inputs")
_ROW_COUNTS = ("N", "n", "num_rows", "n_rows", "num_obs", "n_obs")
_CLASS_COUNTS = ("num_classes", "n_classes")
_GROUP_COUNTS = ("J", "num_groups", "n_groups")


@dataclass
class Roles:
    """What a model's arguments take; the fields are those of `Encoder`, by column name."""

    target: str = "y"
    matrix: str | None = None
    named: dict[str, str] = field(default_factory=dict)
    counts: dict[str, str | None] = field(default_factory=dict)


def model_file(reference: str) -> tuple[Path, str]:
    """The path and the function's name in `file.py:function`; `model` if none is given."""
    match = re.fullmatch(r"(.+\.py)(?::(\w+))?", reference)
    if not match:
        raise DataError(f"--model must be glm, mlp or file.py:function; got {reference!r}.")
    return Path(match[1]), match[2] or "model"


def load_model(reference: str) -> Callable[..., Any]:
    """Run the user's file, as `python file.py` would but for its main block."""
    path, name = model_file(reference)
    if not path.is_file():
        raise DataError(f"--model: there is no file {str(path)!r}.")
    module = ModuleType(f"bayesuq_model_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise DataError(f"{path} failed to load: {describe_failure(error, path)}") from error
    model = getattr(module, name, None)
    if not callable(model):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise DataError(
            f"{path} has no function {name!r}; it defines {listing(own) or 'none'}. "
            f"Name one, as in {path.name}:{own[0] if own else 'function'}."
        )
    return model


def describe_failure(error: BaseException, path: Path) -> str:
    """An exception in one line, with the last line of the user's file that it went through."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def assign_roles(
    model: Callable[..., Any], table: Table, target: str, ignored: Collection[str], text: set[str]
) -> Roles:
    """Match arguments to columns. Adds to `text` the columns that turn out to be groups."""
    parameters = {
        name: parameter.default
        for name, parameter in inspect.signature(model).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    columns = {name: _column_for(name, table) for name in parameters}
    columns = {name: None if column in ignored else column for name, column in columns.items()}
    free = [name for name in parameters if columns[name] is None]
    optional = [name for name in free if parameters[name] is None]
    candidates = [name for name in parameters if columns[name] == target]
    candidates += [name for name in _TARGETS if name in free]
    candidates += optional if len(optional) == 1 else []
    if not candidates:
        raise DataError(
            f"No argument of the model ({listing(parameters)}) takes the target {target!r}. "
            "Name one after that column, or y."
        )
    roles = Roles(candidates[0])
    roles.named = {name: column for name, column in columns.items() if column not in (None, target)}  # type: ignore[misc]
    for name in free:
        if name == roles.target:
            continue
        counted = [column for argument, column in roles.named.items() if _counts(name, argument)]
        counted += [column for column in roles.named.values() if _counts(name, column)]
        if name in _MATRICES and roles.matrix is None:
            roles.matrix = name
        elif name in _ROW_COUNTS:
            roles.counts[name] = None
        elif name in _CLASS_COUNTS:
            roles.counts[name] = target
        elif counted or (name in _GROUP_COUNTS and roles.named):
            roles.counts[name] = counted[0] if counted else _only_group(name, table, roles, text)
        elif parameters[name] is inspect.Parameter.empty:
            raise DataError(
                f"The model's argument {name!r} matches no column of {table.source} "
                f"({listing(table.cells)}). Rename it after a column, give it a default, or call "
                "it x (all other columns), N (rows) or num_<column> (that column's groups)."
            )
    text.update(column for column in roles.counts.values() if column)
    return roles


def refuse_unranked_labels(
    model: Callable[..., Any], data: dict[str, Any], encoder: Encoder
) -> None:
    """Refuse words as an ordinal outcome: sorted, they give high, low, medium."""
    labels = encoder.target.labels
    if len(labels) < 3 or all(re.search(r"[0-9]|^.$", label) for label in labels):
        return
    try:
        sites = bind(read_source(model, data)).structure.sites
    except BayesuqError:  # The fit raises it again.
        return
    for name, site in sites.items():
        if "Ordered" in site.family and encoder.target_argument in names(
            site.value_from, "argument"
        ):
            raise DataError(
                f"Site {name!r} ranks the labels of {encoder.target.name!r}, but "
                f"{listing(labels, 6)} show no rank. Put a number before each, as in '1 low'."
            )


def _column_for(argument: str, table: Table) -> str | None:
    # Models use n and N, or x and X, for different things: only an exact name overrides those.
    if argument in ("N", "J", "X") and argument not in table.cells:
        return None
    plain = {re.sub(r"[\W_]+", "", fold(column)): column for column in table.cells}
    stem = re.sub(r"_(idx|index|id|code)$", "", argument)
    return table.find(argument) or plain.get(fold(argument).replace(" ", "")) or table.find(stem)


def _counts(argument: str, name: str) -> bool:
    """Whether `argument` is the number of `name`, as num_counties is of county."""
    stem = re.sub(r" (idx|index|id|code)$", "", fold(name))
    forms = {fold(name), stem, stem + "s", stem + "es", stem[:-1] + "ies"}
    return any(fold(argument) == f"{prefix} {form}" for prefix in ("n", "num") for form in forms)


def _only_group(argument: str, table: Table, roles: Roles, text: set[str]) -> str:
    """The one column that a bare count such as J can mean."""
    columns = [
        parse(table, name, "text" if name in text else None) for name in roles.named.values()
    ]
    several = [column for column in columns if column.values.nunique() > 2]
    tiers = [
        [column for column in columns if column.name in text],
        [column for column in several if column.kind == "text"],
        [column for column in several if column.is_whole],
        [column for column in columns if column.kind == "text"],
    ]
    groups = next((tier for tier in tiers if tier), [])
    if len(groups) != 1:
        raise DataError(
            f"It is unclear which of {listing(roles.named.values())} holds the groups that "
            f"{argument!r} counts. Say so with --categorical, or rename it num_<column>."
        )
    return groups[0].name
