"""`cross_validate`: each row scored by a fit to the other folds."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesuq._analysis.rows import IndependentRows, analysed_rows, row_structure
from bayesuq._checking.held_out import HeldOutScores
from bayesuq._checking.loo import named_rows
from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import BayesuqError, InferenceWarning, UnsupportedModelError
from bayesuq._methods.base import Method, prepared
from bayesuq._methods.problem import bind_checked
from bayesuq._methods.registry import resolve_method
from bayesuq._model.arguments import Model, units_of
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Source, read_source
from bayesuq._posterior.discrete_draws import positions_to_predict
from bayesuq._posterior.draws import Draws
from bayesuq._posterior.fit import fit_bound
from bayesuq._posterior.posterior import Posterior, as_posterior
from bayesuq._predictive.predictive import predictive_of
from bayesuq._progress import bar, showing
from bayesuq._queries.new_data import observed, read_new_rows
from bayesuq._rewriting.discrete import summed_out
from bayesuq._seeds import derive_key, split_key
from bayesuq._workbench.executors import as_finished, check_executor
from bayesuq._workbench.folds import (
    DEFAULT_FOLDS,
    assign_folds,
    bind_rows,
    on_rows,
    read_labels,
    require_fixed_units,
    verdict_notes,
)
from bayesuq._workbench.score_errors import rests_on_enough_draws
from bayesuq._workbench.unseen_latents import find_unseen, with_unseen_redrawn

# How far, in nats, two independent integrals over a new group's effect may differ.
_MAX_INTEGRATION_GAP = 0.5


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
    try:
        read_new_rows(bound, train)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(
            f"cross_validate must predict rows in any order; for a series, use bq.backtest. {error}"
        ) from error
    y = observed(bound, train)
    codes = None if groups is None else read_labels("groups", groups, train, len(y))
    fold_of = assign_folds(folds, codes, train, len(y), seed)
    fitter, count = _FoldFitter(source, bound, y, method, seed), fold_of.max() + 1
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
        target=bound.target,
        is_discrete=is_discrete,
        scheme=f"{count}-fold" + " by group" * (codes is not None),
        notes=tuple(notes),
        groups=codes,
        get_posterior=fitter.fit_all_rows,
    )


class _FoldScores(NamedTuple):
    """`settled` says which log densities have little Monte Carlo error."""

    log_densities: np.ndarray
    settled: np.ndarray
    diagnostics: Diagnostics
    is_discrete: bool


@dataclass(frozen=True)
class _FoldFitter:
    """`source` is as the user gave it, `bound` is the model on all rows, and `y` their outcomes."""

    source: Source
    bound: BoundModel
    y: np.ndarray
    method: Method
    seed: int

    def score(self, fold: int, held: np.ndarray) -> _FoldScores:
        label = f"{self.method.name} {fold}"
        key = derive_key(self.seed, label)
        try:
            bound = prepared(self.method, self._without(held))
            fit = fit_bound(bound, self.method, key, seed=self.seed, label=label, progress=False)
            data = self._data(held)
            y, rows = observed(bound, data), read_new_rows(bound, data)
            require_fixed_units(y, self.y[held])
            draws = replace(fit.draws, positions=positions_to_predict(fit, bound, rows))
            predictives = [
                predictive_of(
                    bound,
                    rows,
                    d.positions,
                    key=key,
                    anchors=d.anchors,
                    anchor_index=d.anchor_index,
                )
                for d in _integrating_unseen(bound, draws, key)
            ]
            logs = [predictive.log_prob(y) for predictive in predictives]
            enough = [rests_on_enough_draws(each, y, fit.draws) for each in predictives]
        except BayesuqError as error:
            raise type(error)(f"With fold {fold} left out: {error}") from error
        ends = np.ma.getdata(logs[0]), np.ma.getdata(logs[-1])
        agree = np.isclose(*ends, rtol=0, atol=_MAX_INTEGRATION_GAP, equal_nan=True)
        return _FoldScores(
            np.ma.array(np.logaddexp(*ends) - np.log(2), mask=np.ma.getmaskarray(logs[0])),
            agree & np.all(enough, axis=0),
            fit.diagnostics,
            predictives[0].kind != "continuous",
        )

    def fit_all_rows(self) -> Posterior:
        name, seed = self.method.name, self.seed
        key = derive_key(seed, name)
        return as_posterior(
            fit_bound(self.bound, self.method, key, seed=seed, label=name, progress=None)
        )

    def _data(self, chosen: np.ndarray) -> dict[str, Any]:
        return on_rows(self.source, analysed_rows(self.bound).rows, np.flatnonzero(chosen))

    def _without(self, held: np.ndarray) -> BoundModel:
        """The model as if it had never been given these rows."""
        bound, rows, weights = self.bound, row_structure(self.bound), self.bound.source.weights
        is_weighable = summed_out(bound).structure.row_sites == bound.structure.row_sites
        if not (isinstance(rows, IndependentRows) and rows.rest_is_fixed and is_weighable):
            # A prior, a statistic, a kernel or a sum over shared classes would still read them.
            return bind_rows(self.source, bound, np.flatnonzero(~held))
        kept = rows.take(bound.arguments, np.flatnonzero(~held))
        units = units_of(self.source.function, kept.values)
        bound = replace(bound, arguments=replace(bound.arguments, units=units))
        return bound.with_data({}, ~held * (1.0 if weights is None else weights))


def _integrating_unseen(bound: BoundModel, draws: Draws, key: np.ndarray) -> list[Draws]:
    """The draws as they are, or two independent copies with the unseen latents redrawn."""
    if not bound.treatment.interpret_parameters:
        return [draws]
    unseen = find_unseen(bound, draws.positions)
    # Prediction draws each row's own latents afresh already.
    shared = bound.layout.keys() - dict(analysed_rows(bound).latents).keys()
    if not any(bound.layout[name].read(unseen).any() for name in shared):
        return [draws]
    copies = [with_unseen_redrawn(bound, draws, unseen, part) for part in split_key(key, 2)]
    return [copy or draws for copy in copies]
