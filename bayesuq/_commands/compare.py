"""`bayesuq compare`."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from bayesuq._commands.inputs import check_output, prepare_table
from bayesuq._commands.runtime import connected, keep_compiled_code
from bayesuq._commands.settings import Cluster, Modelling, Reading
from bayesuq._commands.target import inspect_target, parameter_names, with_group_labels
from bayesuq._commands.terminal import say, show_table
from bayesuq._conformal.recalibration import posterior_of
from bayesuq._errors import DataError, InferenceError
from bayesuq._fitted.posterior import fit_state
from bayesuq._methods.registry import resolve_method
from bayesuq._report.formatting import display_table
from bayesuq._report.presentation import Presentation
from bayesuq._workbench.compare import compare
from bayesuq._workbench.comparison import presented

_METHODS = ["laplace", "mean_field", "sample_then_optimize"]
_NETWORK_METHODS = ["laplace", "deep_ensemble", "mean_field", "map"]


def run(
    reading: Reading,
    modelling: Modelling,
    *,
    out: Path,
    methods: list[str] | None,
    reference: str | None,
    level: float,
    test_fraction: float,
    calibration_fraction: float,
    cluster: Cluster,
    command: str,
) -> None:
    check_output(out, (".html", ".htm"), reading.data)
    keep_compiled_code(cluster.cache)
    default = _NETWORK_METHODS if modelling.model == "mlp" else _METHODS
    names = ",".join(methods or default).replace(",", " ").split()
    chosen = {method.name: method for method in map(resolve_method, names)}
    reference = reference or modelling.sampler
    baseline = None if reference.lower() == "none" else resolve_method(reference)
    if not chosen:
        raise DataError(f"--methods names none. Give some, as in --methods {','.join(default)}.")

    # Without test rows there is nothing for conformal regions to be measured on.
    calibration_fraction = calibration_fraction if test_fraction else 0.0
    prepared, table = prepare_table(reading, modelling, test_fraction, calibration_fraction)
    target = inspect_target(prepared)
    with connected(cluster) as executor:
        result = compare(
            prepared.model,
            prepared.parts["training"],
            prepared.parts.get("test"),
            chosen,
            reference=baseline,
            calibration_data=prepared.parts.get("calibration"),
            level=level,
            seed=modelling.seed,
            target=target.site,
            executor=executor,
        )
    source = Path(reading.data)
    settings = {"Command": command, "Data": reading.data}
    if source.is_file():
        with source.open("rb") as file:
            settings["Data"] += f", SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()}"
    settings["Columns"] = " ".join([*prepared.description, *table.notes])
    if modelling.model == "glm":
        settings["Parameters"] = (
            "For standardised inputs, and a standardised target if it is normal."
        )
    names_by_site: Mapping[str, Sequence[str]] = {}
    if result.posteriors:
        state = fit_state(posterior_of(next(iter(result.posteriors.values()))))
        names_by_site = parameter_names(prepared, with_group_labels(prepared, state))
    result = presented(
        result,
        Presentation(
            title=f"Predicting {target.name} in {source.name}",
            settings=settings,
            parameter_names=names_by_site,
            class_names=target.class_names,
            target_name=target.name,
        ),
    )

    # Methods go across and scores down: there are many scores, and terminals are narrow.
    shown = display_table(result.table).T
    show_table(["", *shown.columns], _with_floors_beneath(shown.itertuples(name=None)))
    headline, *rest = result.findings
    say(headline, "bold")
    for sentence in rest:
        say(f"- {sentence}")
    if not result.posteriors:
        raise InferenceError("Every method failed, so there is no report. The reasons are above.")
    result.save_report(out)
    say(f"Wrote {out}.")


def _with_floors_beneath(rows: Iterable[tuple[str, ...]]) -> Iterator[list[str]]:
    for name, *cells in rows:
        parts = [cell.partition(" (floor ") for cell in cells]
        yield [name, *(value for value, _, _ in parts)]
        if any(floor for _, _, floor in parts):
            yield ["(its noise floor)", *(floor and f"({floor}" for _, _, floor in parts)]
