"""A fitted model."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._diagnostics.verdict import Diagnostics
from bayesuq._errors import InferenceWarning
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._posterior import display
from bayesuq._posterior.call_cache import new_rows_once, observed_once
from bayesuq._posterior.discrete_draws import positions_to_predict
from bayesuq._posterior.netcdf import save_tree
from bayesuq._posterior.record import FitState
from bayesuq._predictive.new_labels import new_labels
from bayesuq._predictive.predictive import Predictive, predictive_of
from bayesuq._queries.new_data import read_future_rows
from bayesuq._queries.query import NewRows
from bayesuq._seeds import derive_key

if TYPE_CHECKING:
    import pandas
    import xarray

    from bayesuq._checking.evidence import Evidence
    from bayesuq._checking.held_out import HeldOutScores


@dataclass(kw_only=True, eq=False, repr=False)
class Posterior:
    """Draws from a posterior, with a verdict on them. Made by `fit` and `load`.

    Attributes:
        draws: For each latent and deterministic site, an array (draws, ...): constrained, equally
            weighted, chain after chain.
        diagnostics: Whether to trust them, and why not.
        info: What else the method found, such as `log_evidence`.
        method: The method's name.
        seconds: The wall time of the fit, compilation included.

    Examples:
        >>> posterior.draws["slope"].shape, posterior.diagnostics.verdict
        ((2000,), 'ok')
        >>> posterior.predict({"x": [0.0, 1.0]}).mean.round()
        array([1., 3.])
    """

    draws: dict[str, np.ndarray]
    diagnostics: Diagnostics
    info: dict[str, Any]
    method: str
    seconds: float
    _state: FitState

    def predict(self, data: Any = None) -> Predictive:
        """The target's distribution on the rows of `data`, whatever target `data` holds.

        Arguments that do not have an entry per row default to their training values. With no
        data, the rows are the fitted ones, each with its own fitted latents.
        """
        bound = self._state.require_model()
        rows = new_rows_once(bound, data)
        if rows.repeats_training:
            warnings.warn(
                "These are the training rows, but their per-row latents are drawn afresh, as for "
                "new rows. To keep each row's fitted values, call predict() with no data.",
                InferenceWarning,
                stacklevel=2,
            )
        return self._predictive(bound, rows, data)

    def forecast(self, future: Any = None, *, steps: int | None = None) -> Predictive:
        """The target's distribution on the rows that follow the training rows, in order.

        Samples are joint paths. A target in `future` is never read.

        Args:
            future: The per-row arguments of those rows.
            steps: How many rows follow, where the target is the only per-row argument.
        """
        bound = self._state.require_model()
        return self._predictive(bound, read_future_rows(bound, future, steps), future)

    def _predictive(self, bound: BoundModel, rows: NewRows, data: Any) -> Predictive:
        draws, labels = self._state.draws, new_labels(bound, data)
        return predictive_of(
            bound,
            rows,
            positions_to_predict(self._state, bound, rows),
            key=derive_key(self._state.seed, "predict", *labels),
            anchors=draws.anchors,
            anchor_index=draws.anchor_index,
            new_labels=labels,
        )

    def observed(self, data: Any = None) -> np.ndarray:
        """The target in `data` as its site sees it, (rows, ...): log y for `obs=jnp.log(y)`.

        If some rows are NaN, masked or censored, the result is a NumPy masked array.
        """
        return observed_once(self._state.require_model(), data)

    def check_predictions(self, groups: Any = None) -> "pandas.DataFrame":
        """Compare the training data with replicates from the fit, on statistics that suit them.

        Args:
            groups: (rows,) labels, or an argument's name, by which to check the residuals. By
                default, up to three arguments that hold labels or whole numbers that repeat.

        Returns:
            A row per statistic: its `observed` and `expected` values, the `p_value` of a replicate
            that is higher, whether that is `flagged` as too extreme, and if so a `finding`.
            If `loo_pit` is left out, `attrs["notes"]` says why.
        """
        from bayesuq._checking.predictive_checks import check_predictions

        return check_predictions(fit_state(self), groups)

    def loo(
        self, *, max_refits: int | None = None, progress: bool | None = None
    ) -> "HeldOutScores":
        """Score each training row as if it had been left out of the fit.

        The draws are reweighted, and NUTS refits the model for rows where that fails.

        Args:
            max_refits: Refit only if at most this many rows need it. By default 25; or none for a
                network, or data of over 100,000 numbers.
            progress: Whether to show the refits' progress; by default, in a terminal or a notebook.

        Raises:
            UnsupportedModelError: The draws cannot be reweighted, or the rows cannot be told apart.
        """
        from bayesuq._checking.loo import loo

        return loo(fit_state(self), max_refits, progress)

    def evidence(self) -> "Evidence":
        """The log marginal likelihood, with its standard error and whether it is reliable.

        Raises:
            UnsupportedModelError: A prior is improper, or the draws do not stand for the posterior.
        """
        from bayesuq._checking.evidence import evidence

        return evidence(fit_state(self))

    def sensitivity(self) -> "pandas.DataFrame":
        """How far each parameter moves when the prior, or the likelihood, is raised to a power.

        Returns:
            A row per parameter: its sensitivity to the `prior` and to the `likelihood`. If the
            first reaches 0.05 it is `flagged`, with the `site` at fault and a `finding`.
        """
        from bayesuq._checking.sensitivity import sensitivity

        return sensitivity(fit_state(self))

    def to_arviz(self) -> "xarray.DataTree":
        """The fit in ArviZ's layout, with prior, predictive and log density groups.

        Plates become labelled dimensions, and a `/` in a name becomes `.`. Independent draws form
        one chain. Masked rows are left out, and the others keep their numbers. Past 100 million
        values, log likelihoods are left out and replicates are thinned.
        """
        from bayesuq._posterior.arviz import to_arviz

        return to_arviz(fit_state(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `bq.load`, ArviZ or xarray. It holds the training data."""
        save_tree(posterior_tree(self), path, "posterior")

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page: the verdict, estimates, traces, checks and a methods paragraph."""
        from bayesuq._report.fit_page import save_fit_report

        save_fit_report(fit_state(self), path)

    def __repr__(self) -> str:
        return display.as_text(fit_state(self))

    def _repr_html_(self) -> str:
        return display.as_html(fit_state(self))


def fit_state(posterior: Posterior) -> FitState:
    """A posterior's data, with its public fields as they now stand."""
    return replace(
        posterior._state,  # noqa: SLF001 (the one way in)
        values=posterior.draws,
        diagnostics=posterior.diagnostics,
        info=posterior.info,
        method=posterior.method,
        seconds=posterior.seconds,
    )


def as_posterior(state: FitState) -> Posterior:
    return Posterior(
        draws=state.values,
        diagnostics=state.diagnostics,
        info=state.info,
        method=state.method,
        seconds=state.seconds,
        _state=state,
    )


def posterior_tree(posterior: Posterior) -> "xarray.DataTree":
    """What a file holds of a posterior."""
    from bayesuq._posterior.format_v1 import to_tree

    return to_tree(fit_state(posterior))


def read_posterior(tree: "xarray.DataTree", model: Model | None) -> Posterior:
    from bayesuq._posterior.format_v1 import from_tree

    return as_posterior(from_tree(tree, model))
