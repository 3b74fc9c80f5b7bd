"""Options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

_MODEL, _FILE, _COMPUTING = "Model and columns", "Reading the file", "Computing"

Cache = Annotated[
    bool, Option(help="Keep compiled code on disk for later runs.", rich_help_panel=_COMPUTING)
]


@dataclass(frozen=True)
class Reading:
    """Which table to read, and how."""

    data: Annotated[
        str,
        Argument(
            help="A CSV, TSV, Excel or Parquet file, or diabetes, "
            " breast_cancer, iris, wine or digits."
        ),
    ]
    missing: Annotated[
        Literal["refuse", "drop", "fill"] | None,
        Option(
            help="For rows that lack a value. By default refuse; in predict, what fit did.",
            rich_help_panel=_FILE,
        ),
    ] = None
    encoding: Annotated[str, Option(help="Such as cp1252 or utf-16.", rich_help_panel=_FILE)] = (
        "utf-8"
    )
    sheet: Annotated[
        str | None,
        Option(
            help="A workbook's sheet, by name or by number from 1. By default, the first with the "
            "columns needed.",
            metavar="NAME",
            rich_help_panel=_FILE,
        ),
    ] = None
    decimal: Annotated[
        Literal["point", "comma"] | None,
        Option(help="Settles numbers such as 1.234.", rich_help_panel=_FILE),
    ] = None
    date_order: Annotated[
        Literal["day-first", "month-first"] | None,
        Option(help="Settles dates such as 01/02/2024.", rich_help_panel=_FILE),
    ] = None


@dataclass(frozen=True)
class Modelling:
    """What to predict, from which columns, by which model."""

    target: Annotated[str | None, Option(help="The column to predict.", metavar="COLUMN")] = None
    seed: Annotated[int, Option(help="Sets the split and every draw.")] = 0
    model: Annotated[str, Option(help="glm, mlp, or file.py:function.", rich_help_panel=_MODEL)] = (
        "glm"
    )
    likelihood: Annotated[
        Literal["normal", "bernoulli", "categorical", "poisson", "negative-binomial"] | None,
        Option(
            help="normal, bernoulli, categorical, poisson or negative-binomial. "
            "By default, chosen from the target.",
            metavar="NAME",
            rich_help_panel=_MODEL,
        ),
    ] = None
    ignore: Annotated[
        list[str] | None,
        Option(help="A column to leave out; repeatable.", metavar="COLUMN", rich_help_panel=_MODEL),
    ] = None
    categorical: Annotated[
        list[str] | None,
        Option(help="A column of labels; repeatable.", metavar="COLUMN", rich_help_panel=_MODEL),
    ] = None

    @property
    def sampler(self) -> str:
        """The method to trust by default. On a network NUTS hits its depth cap for minutes."""
        return "mclmc" if self.model == "mlp" else "nuts"


@dataclass(frozen=True)
class Cluster:
    """Where the fits run."""

    scheduler: Annotated[
        str | None,
        Option(help="Fit on this Dask cluster.", metavar="ADDRESS", rich_help_panel=_COMPUTING),
    ] = None
    workers: Annotated[
        int | None,
        Option(
            help="Fit in so many local processes.", metavar="N", min=1, rich_help_panel=_COMPUTING
        ),
    ] = None
    cache: Cache = True

    def __post_init__(self) -> None:
        if self.scheduler and self.workers:
            raise BadParameter("--scheduler joins a cluster and --workers starts one; give one")


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each parameter that is one of these classes, in its place."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if is_dataclass(p.annotation)
    }
    flat = [
        inner.replace(kind=inner.KEYWORD_ONLY)
        for outer in parameters
        for inner in (
            inspect.signature(outer.annotation).parameters.values()
            if outer.name in groups
            else [outer]
        )
    ]

    @wraps(command)
    def gathered(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    gathered.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gathered
