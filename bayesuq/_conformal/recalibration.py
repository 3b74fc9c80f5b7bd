"""Recalibration: one factor, fitted on held-out rows, that widens or sharpens predictions."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesuq._conformal.overlap import (
    Fingerprints,
    Overlap,
    fingerprints,
    outside_fingerprints,
    overlap,
    refuse_training_rows,
)
from bayesuq._errors import DataError, InferenceError, InferenceWarning, UnsupportedModelError
from bayesuq._families.censoring import is_missing
from bayesuq._fitted.posterior import Posterior, posterior_tree, predict_new, read_posterior
from bayesuq._model.arguments import Model
from bayesuq._posterior.netcdf import save_tree
from bayesuq._predictive.labels import normalise
from bayesuq._predictive.predictive import Predictive, Predictor, as_predictive, mixture_of
from bayesuq._predictive.regions import as_labels, pick

if TYPE_CHECKING:
    import xarray

_RANGES = {"temperature": (0.02, 1000.0), "scale": (1e-4, 1e4)}


class Recalibrated:
    """A predictor whose predictions are widened or sharpened. Made by `recalibrate`.

    Attributes:
        method: `"temperature"` or `"scale"`.
        factor: The temperature or scale. Above 1, the predictor was overconfident.

    Examples:
        >>> scaled = bq.recalibrate(classifier, held_out, "temperature")
        >>> scaled.method, scaled.predict(test).probs.shape
        ('temperature', (200, 2))
    """

    def __init__(self, posterior: Any, method: str, factor: float, rows: Fingerprints) -> None:
        self.method, self.factor = method, factor
        self._posterior, self._rows = posterior, rows

    def predict(self, data: Any) -> Predictive:
        """The recalibrated distribution of the target on the rows of `data`."""
        return _rescaled(predict_new(self._posterior, data), self.factor)

    def observed(self, data: Any) -> np.ndarray:
        """The target in `data` as its site sees it, (rows, ...)."""
        return self._posterior.observed(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `bq.load`. It holds the fit and its training data."""
        save_tree(fitted_tree(self), path, "recalibrated")

    def __repr__(self) -> str:
        name = getattr(self._posterior, "method", type(self._posterior).__name__)
        return f"Recalibrated({name}, {self.method}={self.factor:.4g})"

    @classmethod
    def _from_tree(cls, tree: "xarray.DataTree", model: Model | None) -> Any:
        return read_fitted(tree, model, recalibrated=True)


def recalibrate(posterior: Predictor, held_out: Any, method: str = "auto") -> Recalibrated:
    """Fit the one factor that gives held-out rows the highest predictive density.

    Args:
        posterior: A fit, or any object with `predict` and `observed`. Its predictions need `probs`
            for labels, and `mean` and `log_prob` for numbers.
        held_out: Rows with their targets, used neither in the fit nor later in `conformalize`.
        method: `"temperature"` divides the log of the predictive probabilities, which changes no
            row's likeliest label (Guo et al. 2017). `"scale"` stretches an unbounded continuous
            predictive about its mean. `"auto"` takes the one that suits the target.

    Raises:
        DataError: The rows trained the fit.
        InferenceError: They do not pin the factor down, as when every label is predicted right.

    Examples:
        >>> noisier = held_out.assign(y=np.random.default_rng(0).normal(1 + 2 * held_out["x"], 1.5))
        >>> round(bq.recalibrate(posterior, noisier, "scale").factor)  # the model's noise is 0.5
        3
    """
    from scipy.optimize import minimize_scalar

    if not isinstance(posterior, Predictor) or isinstance(posterior, Recalibrated):
        raise DataError(
            "recalibrate takes the result of bq.fit, or another object with predict and observed "
            f"that is not yet recalibrated; got a {type(posterior).__name__}."
        )
    given, y = predict_new(posterior, held_out), posterior.observed(held_out)
    predictive = as_predictive(given)
    suitable = "temperature" if predictive.kind == "categorical" else "scale"
    if method not in ("auto", suitable):
        raise DataError(
            f"A {predictive.kind} target is recalibrated by {suitable!r}, not {method!r}."
        )
    if is_missing(y).all():
        raise DataError("Every held-out row is masked. Pass rows whose targets are observed.")
    is_bounded = hasattr(given, "quantile") and np.isfinite(predictive.quantile([0, 1])).any()
    if predictive.kind == "count" or (is_bounded and suitable == "scale"):
        raise UnsupportedModelError(
            "A scale would move counts or bounded outcomes off their support. Use conformalize, "
            "or observe the target on an unbounded scale, such as obs=jnp.log(y)."
        )
    loss = _label_loss(predictive, y) if suitable == "temperature" else _number_loss(predictive, y)
    if not np.isfinite(loss(1.0)):
        raise InferenceError(
            "The fit gives a held-out outcome no probability at all, which no factor can mend. "
            "Check the fit and those outcomes, or use conformalize."
        )
    bounds = np.log(_RANGES[suitable])
    best = minimize_scalar(
        lambda log: loss(np.exp(log)), bounds=bounds, method="bounded", options={"xatol": 1e-6}
    )
    factor = float(np.exp(best.x))
    sharpest, flattest = map(loss, _RANGES[suitable])
    if sharpest <= best.fun + 1e-9 or (suitable == "scale" and flattest <= best.fun + 1e-9):
        raise InferenceError(
            f"The held-out rows do not pin the {suitable} down, as when every label is predicted "
            f"right; the search ended at {factor:.3g}. Use more held-out rows, or conformalize."
        )
    if flattest <= best.fun + 1e-9:
        warnings.warn(
            "On the held-out rows the fit is no better than a uniform guess, so the best "
            "temperature is infinite, and all labels become about equally likely. Check the fit.",
            InferenceWarning,
            2,
        )
    if not isinstance(posterior, Posterior):
        return Recalibrated(posterior, suitable, factor, outside_fingerprints(posterior, held_out))
    rows = fingerprints(posterior, held_out)
    refuse_training_rows(posterior, rows, f"the {suitable} is too small for new rows", stacklevel=2)
    return Recalibrated(posterior, suitable, factor, rows)


def _label_loss(predictive: Predictive, y: np.ndarray) -> Callable[[float], float]:
    log_probs = mixture_of(predictive).log_probs
    labels, missing = as_labels(y, log_probs.shape)
    log_probs, labels = log_probs[~missing], labels[~missing]
    return lambda temperature: -pick(normalise(log_probs / temperature), labels).mean()


def _number_loss(predictive: Predictive, y: np.ndarray) -> Callable[[float], float]:
    return lambda scale: -_rescaled(predictive, scale).log_prob(y).mean()


def _rescaled(predictive: Any, factor: float) -> Predictive:
    mixture = mixture_of(as_predictive(predictive))
    return Predictive(replace(mixture, factor=mixture.factor * factor))


def _contents(recalibrated: Recalibrated) -> tuple[Posterior, Fingerprints]:
    return recalibrated._posterior, recalibrated._rows  # noqa: SLF001 (the one way in)


def posterior_of(fitted: Any) -> Any:
    return _contents(fitted)[0] if isinstance(fitted, Recalibrated) else fitted


def recalibration_rows(recalibrated: Recalibrated) -> Fingerprints:
    return _contents(recalibrated)[1]


def shared_with_recalibration(recalibrated: Recalibrated, data: Any) -> Overlap:
    inner, earlier = _contents(recalibrated)
    read = fingerprints if isinstance(inner, Posterior) else outside_fingerprints
    return overlap(earlier, read(inner, data))


def require_unused(predictor: Predictor, held_out: Any) -> None:
    posterior = posterior_of(predictor)
    # The members of a stack were all fitted to the same rows.
    if isinstance(members := getattr(posterior, "posteriors", None), dict):
        posterior = next(iter(members.values()), None)
    if isinstance(predictor, Recalibrated):
        shared = shared_with_recalibration(predictor, held_out)
        message = (
            f"{shared.rows} of the calibration rows equal rows that recalibrate used. Sharing rows "
            "voids the guarantee: split the held-out rows in two, a part for each step."
        )
        if shared.certain:
            raise DataError(message)
        if shared.rows:
            warnings.warn(message, InferenceWarning, 3)
    if isinstance(posterior, Posterior):
        rows = fingerprints(posterior, held_out)
        refuse_training_rows(posterior, rows, "the coverage guarantee is void", stacklevel=3)


def fitted_tree(fitted: Any) -> "xarray.DataTree":
    import xarray

    if not isinstance(posterior := posterior_of(fitted), Posterior):
        raise DataError(
            f"Cannot save a {type(posterior).__name__}: a file holds no code. Only a predictor "
            "that is built on the result of bq.fit can be saved."
        )
    tree = posterior_tree(posterior)
    if isinstance(fitted, Recalibrated):
        rows = recalibration_rows(fitted)
        hashes = np.stack(list(rows.values())).view(np.int64)
        tree["recalibration"] = xarray.Dataset({"row_hashes": (("argument", "held_out"), hashes)})
        tree.attrs["recalibration"] = json.dumps([fitted.method, fitted.factor, list(rows)])
    return tree


def read_fitted(
    tree: "xarray.DataTree", model: Model | None, *, recalibrated: bool
) -> Posterior | Recalibrated:
    posterior = read_posterior(tree, model)
    if not recalibrated:
        return posterior
    method, factor, names = json.loads(tree.attrs["recalibration"])
    hashes = np.asarray(tree["recalibration"]["row_hashes"]).view(np.uint64)
    return Recalibrated(posterior, method, factor, dict(zip(names, hashes, strict=True)))
