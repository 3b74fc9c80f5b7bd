"""`cross_validate`: each row scored by a fit to the other folds."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from bayesuq._checking.held_out import HeldOutScores
from bayesuq._checking.loo import named_rows
from bayesuq._errors import InferenceWarning
from bayesuq._methods.base import Method
from bayesuq._methods.problem import bind_checked
from bayesuq._methods.registry import resolve_method
from bayesuq._model.arguments import Model
from bayesuq._model.source import read_source
from bayesuq._progress import bar, showing
from bayesuq._seeds import derive_key
from bayesuq._workbench.executors import as_finished, check_executor
from bayesuq._workbench.fold_scores import FoldFitter, fold_outcomes
from bayesuq._workbench.folds import (
    DEFAULT_FOLDS,
    assign_folds,
    read_labels,
    verdict_notes,
)


def cross_validate(
    model: Model,
    train: Any,
    method: str | Method = "nuts",
    *,
    folds: Any = DEFAULT_FOLDS,
    groups: Any = None,
    seed: int = 0,
    executor: Executor | None = None,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    network: bool | None = None,
    progress: bool | None = None,
) -> HeldOutScores:
    """Score each row under a fit that left out its fold. Folds share their compiled code.

    Args:
        model: A NumPyro model.
        train: Its arguments by name, or a DataFrame.
        method: A method's name, or its settings.
        folds: How many, though no more than there are groups; or (rows,) each row's fold, or the
            name of such a column.
        groups: (rows,) each row's group, or the name of such a column. Whole groups are then left
            out, and are scored as new: their effects are integrated over.
        seed: Decides the folds, which are the same for every model, and the draws.
        executor: Runs the fits: any `concurrent.futures` executor, or a Dask client's.
        target: As in `fit`.
        rows: As in `fit`.
        weights: As in `fit`; for the fits, not for the scores.
        dtype: As in `fit`.
        network: As in `fit`.
        progress: As in `fit`.

    Raises:
        UnsupportedModelError: The model cannot predict some rows from the others.

    Warns:
        InferenceWarning: Some rows' scores are unreliable, as when a fold's verdict is `"bad"`.

    Examples:
        >>> scores = bq.cross_validate(model, train, "laplace", folds=5)
        >>> print(round(scores.elpd / len(train), 1))  # nats per row
        -0.7
    """
    method = resolve_method(method)
    derive_key(seed)
    check_executor(executor)
    source = read_source(
        model, train, target=target, rows=rows, weights=weights, dtype=dtype, network=network
    )
    bound = bind_checked(source)
    y, in_place = fold_outcomes(bound, train)
    codes = None if groups is None else read_labels("groups", groups, train, len(y))
    fold_of = assign_folds(folds, codes, train, len(y), seed)
    fitter, count = FoldFitter(source, bound, y, method, seed, in_place), fold_of.max() + 1
    jobs = ((fold, partial(fitter.score, fold, fold_of == fold)) for fold in range(count))
    pointwise, settled = np.ma.zeros(len(y)), np.ones(len(y), bool)
    diagnostics = {}
    with showing(progress, method.name), bar("folds", count) as advance:
        for fold, result in as_finished(jobs, executor):
            held = fold_of == fold
            pointwise[held], settled[held], diagnostics[fold], is_discrete = result()
            advance(1)
    verdicts = np.array([diagnostics[fold].verdict for fold in range(count)])
    reliable = settled & (verdicts != "bad")[fold_of] | np.ma.getmaskarray(pointwise)
    notes = verdict_notes([diagnostics[fold] for fold in range(count)], "folds")
    if not settled.all():
        notes.append(
            f"Few draws come near the outcome in {named_rows(np.flatnonzero(~settled))}, as with "
            "an outlier or a far group. Such a score is noisy, and may be far too low."
        )
    if not reliable.all():
        message = f"The scores of {np.sum(~reliable):,} rows are unreliable. {' '.join(notes)}"
        warnings.warn(message, InferenceWarning, stacklevel=2)
    return HeldOutScores(
        pointwise=pointwise if np.ma.is_masked(pointwise) else pointwise.data,
        reliable=reliable,
        observed=y,
        target=", ".join(bound.structure.targets),
        is_discrete=is_discrete,
        scheme=f"{count}-fold" + " by group" * (codes is not None),
        notes=tuple(notes),
        groups=codes,
        get_posterior=fitter.fit_all_rows,
    )
