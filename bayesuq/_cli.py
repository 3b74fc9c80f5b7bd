"""The command line's options. JAX and pandas are imported only once a command runs."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from typer import Argument, Option

from bayesuq._commands.settings import Modelling, Reading
from bayesuq._commands.terminal import complain, reporting_warnings
from bayesuq._errors import BayesuqError

app = typer.Typer(
    help="Uncertainty for a table's target, from a ready model or your own NumPyro model.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _check_level(level: float) -> float:
    if not 0 < level < 1:
        raise typer.BadParameter(f"must lie between 0 and 1, such as 0.9; got {level:g}.")
    return level


_MODEL, _FILE = "Model and columns", "Reading the file"
Data = Annotated[
    str,
    Argument(help="A CSV, TSV or Parquet file, or diabetes, breast_cancer, iris, wine or digits."),
]
Target = Annotated[str | None, Option(help="The column to predict.", metavar="COLUMN")]
Level = Annotated[
    float, Option(help="How often a region should hold the outcome.", callback=_check_level)
]
Seed = Annotated[int, Option(help="Sets the split and every draw.")]
CalibrationFraction = Annotated[
    float, Option(help="The share of rows held out for conformal regions; 0 for none.")
]
Model = Annotated[str, Option(help="glm, mlp, or file.py:function.", rich_help_panel=_MODEL)]
Likelihood = Annotated[
    Literal["normal", "bernoulli", "categorical", "poisson", "negative-binomial"] | None,
    Option(
        help="normal, bernoulli, categorical, poisson or negative-binomial. "
        "By default, chosen from the target.",
        metavar="NAME",
        rich_help_panel=_MODEL,
    ),
]
Ignore = Annotated[
    list[str] | None,
    Option(help="A column to leave out; repeatable.", metavar="COLUMN", rich_help_panel=_MODEL),
]
Categorical = Annotated[
    list[str] | None,
    Option(help="A column of labels; repeatable.", metavar="COLUMN", rich_help_panel=_MODEL),
]
Missing = Annotated[
    Literal["refuse", "drop", "fill"] | None,
    Option(help="What to do with rows that lack a value.", rich_help_panel=_FILE),
]
Encoding = Annotated[str, Option(help="Such as cp1252 or utf-16.", rich_help_panel=_FILE)]
Decimal = Annotated[
    Literal["point", "comma"] | None,
    Option(help="Settles numbers such as 1.234.", rich_help_panel=_FILE),
]
DateOrder = Annotated[
    Literal["day-first", "month-first"] | None,
    Option(help="Settles dates such as 01/02/2024.", rich_help_panel=_FILE),
]


@app.command()
def compare(
    context: typer.Context,
    data: Data,
    target: Target = None,
    out: Annotated[Path, Option(help="The HTML report.", readable=False)] = Path("report.html"),
    methods: Annotated[
        list[str] | None,
        Option(help="Names with commas between; the default suits the model.", metavar="NAMES"),
    ] = None,
    reference: Annotated[
        str | None, Option(help="nuts by default, mclmc for mlp; or none.", metavar="NAME")
    ] = None,
    level: Level = 0.9,
    seed: Seed = 0,
    test_fraction: Annotated[
        float, Option(help="The share of rows to score; 0 compares parameters only.")
    ] = 0.2,
    calibration_fraction: CalibrationFraction = 0.2,
    model: Model = "glm",
    likelihood: Likelihood = None,
    ignore: Ignore = None,
    categorical: Categorical = None,
    missing: Missing = "refuse",
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Fit several methods, compare them with a reference, and write a report."""
    from bayesuq._commands.compare import run

    run(
        Reading(data, encoding, decimal, date_order, missing),
        Modelling(target, model, likelihood, ignore or [], categorical or [], seed),
        out=out,
        methods=methods,
        reference=reference,
        level=level,
        test_fraction=test_fraction,
        calibration_fraction=calibration_fraction,
        command=shlex.join(["bayesuq", *context.obj]),
    )


@app.command()
def fit(
    data: Data,
    target: Target = None,
    out: Annotated[Path, Option(help="The saved fit, netCDF.", readable=False)] = Path("fit.nc"),
    method: Annotated[
        str | None, Option(help="nuts by default, mclmc for mlp.", metavar="NAME")
    ] = None,
    seed: Seed = 0,
    calibration_fraction: CalibrationFraction = 0.2,
    model: Model = "glm",
    likelihood: Likelihood = None,
    ignore: Ignore = None,
    categorical: Categorical = None,
    missing: Missing = "refuse",
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Fit one method, and save it with the table's encoding."""
    from bayesuq._commands.fit import run

    run(
        Reading(data, encoding, decimal, date_order, missing),
        Modelling(target, model, likelihood, ignore or [], categorical or [], seed),
        out=out,
        method=method,
        calibration_fraction=calibration_fraction,
    )


@app.command()
def predict(
    saved: Annotated[Path, Argument(help="What `bayesuq fit` wrote.", metavar="FIT")],
    data: Data,
    out: Annotated[
        Path,
        Option(help="The rows with their predictions: .csv, .tsv or .parquet.", readable=False),
    ] = Path("predictions.csv"),
    level: Level = 0.9,
    model: Annotated[
        str | None, Option(help="file.py:function, if the fit is of your own model.")
    ] = None,
    missing: Missing = None,
    encoding: Encoding = "utf-8",
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Write predictions, with intervals or label sets, for the rows of a new file."""
    from bayesuq._commands.predict import run

    reading = Reading(data, encoding, decimal, date_order, missing)
    run(saved, reading, out=out, level=level, model=model)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. A mistake ends in one line and status 1, or 2 for a misused option."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with reporting_warnings():
            status = app(words or ["--help"], prog_name="bayesuq", standalone_mode=False, obj=words)
    except typer.TyperException as error:
        complain(f"{error.format_message().rstrip('.')}. See --help.")
        status = error.exit_code
    except BayesuqError as error:
        complain(str(error))
        status = 1
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        status = 1
    except MemoryError:
        complain("Out of memory. Use fewer rows or columns, or a cheaper method.")
        status = 1
    sys.exit(status or 0)
