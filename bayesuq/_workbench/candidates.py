"""The methods and fits that `compare` is given, by label."""

from collections.abc import Iterable, Mapping
from typing import Any

from bayesuq._conformal.recalibration import Recalibrated, posterior_of
from bayesuq._errors import DataError
from bayesuq._fitted.posterior import Posterior
from bayesuq._methods.base import Method
from bayesuq._methods.registry import resolve_method
from bayesuq._predictive.predictive import Predictor
from bayesuq._workbench.comparison import Fitted

Candidate = Method | Fitted


def read_candidates(methods: Any, reference: Any) -> tuple[dict[str, Candidate], str | None]:
    """Every method or fit by label, the reference first, and the reference's label."""
    candidates = _labelled(methods)
    if reference is None:
        if not candidates:
            raise DataError('There is nothing to compare. Pass methods, such as ["laplace"].')
        return candidates, None
    if isinstance(reference, str) and reference in candidates:
        label, candidate = reference, candidates[reference]
    else:
        given = _labelled(reference if isinstance(reference, Mapping) else [reference])
        if len(given) != 1:
            raise DataError("reference must be one method or fit, or one {label: method}.")
        ((label, candidate),) = given.items()
        same = [name for name, other in candidates.items() if other is candidate]
        if same and not isinstance(reference, Mapping):
            label = same[0]
        elif label in candidates and candidates[label] != candidate:
            if isinstance(reference, Mapping) or "reference" in candidates:
                raise DataError(f"{label!r} labels both a method and the reference. Rename one.")
            label = "reference"
    if is_outside(candidate):
        raise DataError(f"The reference needs draws, and {label!r} has none. Put it in methods.")
    return {label: candidate} | candidates, label


def _labelled(methods: Any) -> dict[str, Candidate]:
    if isinstance(methods, Mapping):
        if not all(isinstance(label, str) and label for label in methods):
            raise DataError(f"Labels must be text that is not empty; got {list(methods)}.")
        return {label: _candidate(item) for label, item in methods.items()}
    several = isinstance(methods, Iterable) and not isinstance(methods, str)
    candidates: dict[str, Candidate] = {}
    for candidate in map(_candidate, methods if several else [methods]):
        label = _name(candidate)
        if label in candidates:
            raise DataError(
                f"Two of the methods are named {label!r}. Label them: "
                'methods={"first": ..., "second": ...}.'
            )
        candidates[label] = candidate
    return candidates


def _candidate(item: Any) -> Any:
    if hasattr(item, "predict") and not isinstance(item, Predictor):
        raise DataError(
            f"The {type(item).__name__} has no `observed`. Wrap it in a class with predict(data) "
            "and observed(data), as bq.Predictor shows."
        )
    return item if isinstance(item, Predictor) else resolve_method(item)


def is_outside(candidate: Any) -> bool:
    """Whether it is a predictor that `bq.fit` did not make, and so has no draws."""
    return isinstance(candidate, Predictor) and not isinstance(posterior_of(candidate), Posterior)


def _name(candidate: Candidate) -> str:
    if isinstance(candidate, Recalibrated):
        return f"{_name(posterior_of(candidate))}_recalibrated"
    if is_outside(candidate):
        return type(candidate).__name__
    return candidate.name if isinstance(candidate, Method) else candidate.method
