"""Each method's answer to the user's own questions, held against the reference's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesuq._conformal.recalibration import posterior_of
from bayesuq._errors import DataError
from bayesuq._estimates.estimate import Estimate
from bayesuq._estimates.summary import label_text, summarise
from bayesuq._fitted.posterior import Posterior, fit_state
from bayesuq._model.arguments import as_numbers, is_numbers
from bayesuq._report.columns import COLUMNS, with_errors
from bayesuq._report.estimands import MEASURES, column_of
from bayesuq._report.results import Results
from bayesuq._report.tolerances import PARAMETERS, joint_standing
from bayesuq._workbench.analysis import failure_reason
from bayesuq._workbench.distances import MIN_DRAWS, ParameterYardstick

Estimands = Mapping[str, Callable[[Posterior], Any]]

_SHOWN = ["mean", "sd", "lower", "upper", "p_positive"]


def check_estimands(estimands: Any) -> None:
    if not isinstance(estimands, Mapping) or not all(map(callable, estimands.values())):
        raise DataError(
            "estimands must map names to functions of a posterior, as in "
            "{'effect': lambda p: p.contrast('treated', (0, 1))}."
        )
    taken = {*with_errors(list(COLUMNS)), "method", "test", "verdict", "reason", "row"}
    for name in estimands:
        own = {name, *(column_of(name, measure) for measure in MEASURES)}
        if not isinstance(name, str) or not name or "/" in name or own & taken:
            raise DataError(
                f"The estimand {name!r} needs another name: text without a '/', which gives no "
                "column that the table already has."
            )
        taken |= own


def with_estimands(
    results: Results, fits: Mapping[str, Any], estimands: Estimands, seed: int
) -> Results:
    """The results with columns for each estimand. One that fails for some fits gets a note."""
    table, notes, parts = results.table.copy(), list(results.notes), []
    labels = table.index.get_level_values("method")
    for name, function in estimands.items():
        answers, errors = {}, {}
        for label, fitted in fits.items():
            try:
                answers[label] = _answer(name, function, posterior_of(fitted), results.level)
            except Exception as error:  # The function is the user's own.
                errors[label] = error
        if errors and not answers:
            raise next(iter(errors.values()))
        notes += [f"{label} gives no {name}: {failure_reason(e)}" for label, e in errors.items()]
        parts += [own.assign(method=label, estimand=name) for label, (_, own) in answers.items()]
        found = _measured(results, {label: each[0] for label, each in answers.items()}, seed)
        if all(len(own) == 1 for _, own in answers.values()):
            means = {label: own["mean"].iloc[0] for label, (_, own) in answers.items()}
            table[name] = [means.get(label, np.nan) for label in labels]
        for measure in MEASURES if results.reference else ():
            absent = "undecided" if measure == "matches" else np.nan
            column = [found.get(label, {}).get(measure, absent) for label in labels]
            table[column_of(name, measure)] = column
    names = ["estimand", "method", "row", *_SHOWN]
    records = pd.concat(parts)[names].to_dict("records") if parts else []
    return replace(results, table=table, notes=tuple(notes), estimates=tuple(records))


def _answer(
    name: str, function: Callable[[Posterior], Any], posterior: Posterior, level: float
) -> tuple[np.ndarray, pd.DataFrame]:
    """(draws, rows) values, and their summary."""
    found, state = function(posterior), fit_state(posterior)
    if isinstance(found, Estimate):
        draws, index = found.draws, found.table.index
        keys = [key if index.nlevels > 1 else (key,) for key in index]
        rows = [
            ", ".join(f"{n} = {label_text(v)}" for n, v in zip(index.names, key, strict=True) if n)
            for key in keys
        ]
    else:
        draws, count = as_numbers(found), len(state.draws.positions)
        if not is_numbers(draws) or draws.shape[:1] != (count,):
            raise DataError(
                f"The estimand {name!r} must give an Estimate, or an array with a value for each "
                f"of the {count:,} draws; got a {type(found).__name__} of shape {np.shape(found)}."
            )
        draws = draws.reshape(count, -1).astype(float)
        rows = [str(row) for row in range(draws.shape[1])] if draws.shape[1] > 1 else [""]
    table = summarise(state, draws, pd.Index(rows, name="row"), level)
    return draws, pd.DataFrame(table).reset_index()


def _measured(
    results: Results, draws: Mapping[str, np.ndarray], seed: int
) -> dict[str, dict[str, Any]]:
    """By label, the distances of an estimand's worst rows from the reference's, with floors."""
    reference = results.reference
    if reference is None or len(base := draws.get(reference, np.zeros(0))) < MIN_DRAWS:
        return {}
    yardstick, found = ParameterYardstick({"": base}, [""], seed), {}
    is_trusted = results.on(results.tests[0]).loc[reference, "verdict"] == "ok"
    for label, own in draws.items():
        if yardstick.elements and own.shape[1] == base.shape[1]:
            columns = yardstick.measure({"": own})[0]
            is_fair = is_trusted and results.fits[label].same_posterior
            word = (is_fair and joint_standing(columns, PARAMETERS)) or "undecided"
            found[label] = {**columns, "matches": "" if label == reference else word}
    return found
