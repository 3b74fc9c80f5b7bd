"""`explain`: what the analysis finds in a model, and what will work, without fitting it."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from bayesuq._analysis.analysis import analysis_of, rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._checking.schemes import scheme_of
from bayesuq._errors import BayesuqError
from bayesuq._methods.problem import validate
from bayesuq._model.arguments import Model, nest
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.labels import with_labels
from bayesuq._model.source import read_source
from bayesuq._queries.held_outcomes import with_outcome_argument
from bayesuq._queries.matching import target_arguments, target_rows
from bayesuq._queries.new_data import future_of, own_latents, query_of
from bayesuq._queries.sampled_times import time_argument
from bayesuq._queries.time_axis import along_time
from bayesuq._rewriting.discrete import summed_out, summing_finding
from bayesuq._rewriting.pipeline import rewritten
from bayesuq._rewriting.rewrite import Loss
from bayesuq._rewriting.training import refuse_unsampled
from bayesuq._workbench.folds import on_rows

if TYPE_CHECKING:
    import pandas as pd

_NUM_TRIED_ROWS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What bayesuq sees in a model. Made by `explain`; it prints, and shows as a table.

    Attributes:
        table: A pandas DataFrame with a row per subject: `target`, `rows`, `groups`, each rewrite,
            `fit`, `predict`, `forecast` and `loo`. `status` says whether a rewrite `applies` or is
            `declined`, and whether a step `works` or is `refused`. `finding` says how or why, and
            `basis` whether that was `proved` from traces, `tested`, `guessed` or `declared`.

    Examples:
        >>> bq.explain(model, train).table.loc["loo", "status"]
        'works'
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        lines = (
            f"{subject}{f' ({status})' if status else ''}: {finding}"
            for subject, status, finding, _ in self.table.itertuples()
        )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            each = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(each)}</tr>"

        body = "".join(line("td", row) for row in self.table.itertuples())
        # The classes keep a notebook's MathJax away from dollar signs in users' names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><thead>'
            f"{line('th', ['', *self.table.columns])}</thead><tbody>{body}</tbody></table></div>"
        )


def explain(
    model: Model,
    data: Any = None,
    *,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    network: bool | None = None,
    coords: Mapping[str, Any] | None = None,
) -> Explanation:
    """Say what bayesuq finds in a model, and which steps will work. Nothing is fitted.

    The arguments are those of `fit`. `predict` and `forecast` are tried on a few training rows,
    so other rows may still be refused.

    Raises:
        DataError: The model cannot be run on the data.

    Examples:
        >>> bq.explain(model, train).table.loc["rows", "finding"]
        "The 200 rows of 'x' and 'y' are independent."
    """
    import pandas as pd

    settings = {"target": target, "rows": rows, "weights": weights, "dtype": dtype}
    bound = bind(read_source(model, data, network=network, coords=coords, **settings))
    found: list[tuple[str, ...]] = [
        (each.subject, "", each.note, each.basis) for each in analysis_of(bound).findings
    ]
    fit = _attempt("fit", _fit, bound)
    if fit[1] == "works":
        found += _rewrites(bound)
    steps = {"predict": _predict, "forecast": _forecast, "loo": _loo}
    found += [fit, *(_attempt(name, step, bound) for name, step in steps.items())]
    table = pd.DataFrame(found, columns=["subject", "status", "finding", "basis"])
    return Explanation(table.set_index("subject"))


def _attempt(name: str, step: Callable[[BoundModel], str], bound: BoundModel) -> tuple[str, ...]:
    try:
        return name, "works", Finding(name, step(bound)).note, "tested"
    except BayesuqError as error:
        return name, "refused", str(error), "tested"


def _rewrites(bound: BoundModel) -> Iterator[tuple[str, ...]]:
    pipeline, summing = rewritten(summed_out(bound), get_args(Loss)), summing_finding(bound)
    applied = [summing] * bool(bound.structure.discrete) + [r.finding for _, r in pipeline.applied]
    for each in (summing, *pipeline.findings):
        yield each.subject, "applies" if each in applied else "declined", each.note, each.basis


def _fit(bound: BoundModel) -> str:
    validate(bound)
    refuse_unsampled(bound)
    size = summed_out(bound).size
    return f"it has {size:,} continuous value{'s' * (size != 1)} to infer"


def _some_rows(bound: BoundModel) -> dict[str, Any]:
    """The last few training rows, as a user would pass them."""
    source, rows = bound.source, target_rows(bound)
    labelled = replace(source, values=with_labels(source))
    return on_rows(labelled, rows.arguments, np.arange(rows.size)[-_NUM_TRIED_ROWS:])


def _predict(bound: BoundModel) -> str:
    rows = rows_of(bound := with_outcome_argument(bound))
    if rows.kind == "field":
        query_of(bound, nest(with_labels(bound.source)), "same")
        return "the fitted rows keep their latents, and may be given new inputs"
    query_of(bound, _some_rows(bound), "new")
    if rows.kind == "process":
        return "new points are conditioned on the training rows"
    if rows.kind == "series":
        return f"the solution is found at any new values of {bound.derived(time_argument)!r}"
    if own_latents(bound):
        return "units='new' draws each row's own latents afresh, and units='same' keeps them"
    return "new rows may come in any order"


def _forecast(bound: BoundModel) -> str:
    bound = along_time(with_outcome_argument(bound), None, 1)[0]
    rows = target_rows(bound)
    inputs = sorted(set(rows.arguments.arrays) - target_arguments(bound))
    if rows.kind == "series" and bound.derived(time_argument):
        return "as predict, at later times"
    future = {
        name: value
        for name, value in _some_rows(bound).items()
        if name not in rows.arguments.counts
    }
    # These rows stand in for later ones, so their dates must not be held against the fit's.
    future_of(
        replace(bound, source=replace(bound.source, dates=None)),
        future,
        min(_NUM_TRIED_ROWS, rows.size),
    )
    if rows.kind != "series":
        return "as predict, since the rows' order does not matter"
    return f"pass the future {' and '.join(map(repr, inputs))}" if inputs else "pass steps="


def _loo(bound: BoundModel) -> str:
    scheme = scheme_of(bound, None)
    return " ".join([f"{scheme.size:,} rows: {scheme.name}.", *scheme.notes]).removesuffix(".")
