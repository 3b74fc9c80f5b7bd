"""The command line's options. JAX and pandas are imported only once a command runs."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from bayesuq._commands.settings import Cache, Cluster, Modelling, Reading, with_shared_options
from bayesuq._commands.terminal import complain, reporting_warnings
from bayesuq._errors import BayesuqError

# Click's in older releases of Typer and its own in newer ones, and public in neither.
_USAGE_ERROR: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Uncertainty for a table's target, from a ready model or your own NumPyro model.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _check_level(level: float) -> float:
    if not 0 < level < 1:
        raise typer.BadParameter(f"must lie between 0 and 1, such as 0.9; got {level:g}.")
    return level


Level = Annotated[
    float, Option(help="How often a region should hold the outcome.", callback=_check_level)
]
CalibrationFraction = Annotated[
    float, Option(help="The share of rows held out for conformal regions; 0 for none.")
]


@app.command()
@with_shared_options
def compare(
    context: typer.Context,
    modelling: Modelling,
    reading: Reading,
    cluster: Cluster,
    out: Annotated[Path, Option(help="The HTML report.", readable=False)] = Path("report.html"),
    methods: Annotated[
        list[str] | None,
        Option(help="Names with commas between; the default suits the model.", metavar="NAMES"),
    ] = None,
    reference: Annotated[
        str | None, Option(help="nuts by default, mclmc for mlp; or none.", metavar="NAME")
    ] = None,
    level: Level = 0.9,
    test_fraction: Annotated[
        float, Option(help="The share of rows to score; 0 compares parameters only.")
    ] = 0.2,
    calibration_fraction: CalibrationFraction = 0.2,
) -> None:
    """Fit several methods, compare them with a reference, and write a report."""
    from bayesuq._commands.compare import run

    run(
        reading,
        modelling,
        out=out,
        methods=methods,
        reference=reference,
        level=level,
        test_fraction=test_fraction,
        calibration_fraction=calibration_fraction,
        cluster=cluster,
        command=shlex.join(["bayesuq", *context.obj]),
    )


@app.command()
@with_shared_options
def fit(
    modelling: Modelling,
    reading: Reading,
    out: Annotated[Path, Option(help="The saved fit, netCDF.", readable=False)] = Path("fit.nc"),
    report: Annotated[
        Path | None,
        Option(help="Also write an HTML report on the fit.", readable=False),
    ] = None,
    method: Annotated[
        str | None, Option(help="nuts by default, mclmc for mlp.", metavar="NAME")
    ] = None,
    calibration_fraction: CalibrationFraction = 0.2,
    cache: Cache = True,
) -> None:
    """Fit one method, and save it with the table's encoding."""
    from bayesuq._commands.fit import run
    from bayesuq._commands.runtime import keep_compiled_code

    keep_compiled_code(cache)
    run(
        reading,
        modelling,
        out=out,
        report=report,
        method=method,
        calibration_fraction=calibration_fraction,
    )


@app.command()
@with_shared_options
def predict(
    saved: Annotated[Path, Argument(help="What `bayesuq fit` wrote.", metavar="FIT")],
    reading: Reading,
    out: Annotated[
        Path,
        Option(help="The rows with their predictions: .csv, .tsv or .parquet.", readable=False),
    ] = Path("predictions.csv"),
    level: Level = 0.9,
    model: Annotated[
        str | None, Option(help="file.py:function, if the fit is of your own model.")
    ] = None,
    cache: Cache = True,
) -> None:
    """Write predictions, with intervals or label sets, for the rows of a new file."""
    from bayesuq._commands.predict import run
    from bayesuq._commands.runtime import keep_compiled_code

    keep_compiled_code(cache)
    run(saved, reading, out=out, level=level, model=model)


@app.command()
@with_shared_options
def study(
    file: Annotated[Path, Argument(help="The study, a TOML file.", readable=False)],
    cluster: Cluster,
    out: Annotated[
        Path | None,
        Option(help="The output folder; by default FILE without its suffix.", readable=False),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Only look for mistakes, and count the cells to run.")
    ] = False,
) -> None:
    """Run models x data sets x methods x splits, and write tables and figures. Resumes."""
    from bayesuq._commands.study import run

    run(file, out=out, check=check, cluster=cluster)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command. A mistake ends in one line and status 1, or 2 for a misused option."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with reporting_warnings():
            status = app(words or ["--help"], prog_name="bayesuq", standalone_mode=False, obj=words)
    except _USAGE_ERROR as error:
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
