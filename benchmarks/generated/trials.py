"""Fitting a generated model, and holding the result against its exact answer."""

import time
import warnings
from typing import Any

import numpy as np

import bayesuq as bq
from benchmarks.generated.curves import Curve
from benchmarks.generated.hierarchies import Hierarchy
from benchmarks.generated.quadrature import Moments
from benchmarks.generated.statements import Case

# A model's number is 100 times its structure's, plus its place among that structure's models.
_STRIDE, _STRUCTURES = 100, 22
_MODELS = {Curve: 31, Hierarchy: 12}
# Batches and spellings are a matter of the structure, so its first few models try them.
_THOROUGH = 9
# Compiling takes longer than fitting, so a structure meets NUTS and only two of these.
OTHER_METHODS = (
    "laplace",
    "full_rank",
    "pathfinder",
    "mclmc",
    "laplace_mixture",
    "mean_field",
    "hmc",
)
_ERRORS = (bq.DataError, bq.InferenceError, bq.UnsupportedModelError)


def draw_structure(index: int, seed: int = 0) -> Curve | Hierarchy:
    """Three in five are curves. The checks were developed on seed 0, which the tests use."""
    random, (lap, place) = np.random.default_rng([2 * seed, index]), divmod(index, 5)
    if place % 2:
        return Hierarchy.draw(random, 2 * lap + place // 2)
    return Curve.draw(random, 3 * lap + place // 2)


def model_numbers(most: int = _STRIDE) -> list[int]:
    """Of up to `most` models of each structure."""
    return [
        _STRIDE * index + place
        for index in range(_STRUCTURES)
        for place in range(min(_MODELS[type(draw_structure(index))], most))
    ]


def draw_model(number: int, seed: int = 0) -> tuple[Curve | Hierarchy, Case]:
    structure = draw_structure(number // _STRIDE, seed)
    return structure, structure.case(np.random.default_rng([2 * seed + 1, number]))


def plan(number: int) -> tuple[str, bool]:
    """A model's method, and whether that is also run on the second spelling."""
    index, place = divmod(number, _STRIDE)
    others = (OTHER_METHODS[(2 * index + step) % len(OTHER_METHODS)] for step in (0, 1))
    return ("nuts", *others)[place % 3], place % 3 == index % 3 and place < _THOROUGH


def run_trial(
    number: int, method: str, both_spellings: bool, seed: int = 0
) -> list[dict[str, Any]]:
    """A record for each spelling."""
    structure, case = draw_model(number, seed)
    records, answers = [], []
    for respelt in (False, True)[: 1 + both_spellings]:
        started = time.process_time()
        record, found = _fit(structure.model(respelt), case, method, number)
        answers.append(found)
        if respelt and all(answers):
            record["spelling_gap"] = _gap(*answers, case.exact)
        heading = {"model": number, "structure": str(structure), "method": method}
        seconds = round(time.process_time() - started, 2)
        records.append({**heading, "respelt": respelt, **record, "cpu_seconds": seconds})
    return records


def _fit(model: Any, case: Case, method: str, number: int) -> tuple[dict[str, Any], dict[str, Any]]:
    with warnings.catch_warnings(action="ignore", category=bq.InferenceWarning):
        try:
            posterior = bq.fit(model, case.data, method, seed=number, target="obs", progress=False)
        except _ERRORS as error:
            return {"verdict": "failed", "message": str(error)[:200]}, {}
    sites = {name: posterior.draws[name] for name in case.exact if name != "new"}
    found = {name: Moments(draws.mean(axis=0), draws.std(axis=0)) for name, draws in sites.items()}
    failed = "; ".join(check.name for check in posterior.diagnostics.checks if not check.passed)
    record = {"verdict": posterior.diagnostics.verdict, "message": failed}
    record["mean_error"], record["sd_factor"] = _errors(found, case.exact)
    is_thorough = number % _STRIDE < _THOROUGH
    if record["verdict"] != "ok" and not is_thorough:
        return record, found
    try:
        whole = _predict(posterior, case, np.arange(len(case.is_random)))
        if is_thorough:
            record["batch_gap"] = np.nan_to_num(_batch_gap(posterior, case, whole), nan=np.inf)
    except _ERRORS as error:
        return record | {"refusal": str(error)[:200]}, found
    record["new_mean_error"], record["new_sd_factor"] = _errors({"new": whole}, case.exact)
    return record, found


def _predict(posterior: bq.Posterior, case: Case, rows: np.ndarray) -> Moments:
    predictive = posterior.predict(case.new | {name: case.new[name][rows] for name in case.per_row})
    return Moments(predictive.mean, predictive.std)


def _batch_gap(posterior: bq.Posterior, case: Case, whole: Moments) -> float:
    """How far, in predictive sds, a row moves when it is alone or among as many as were fitted."""
    fixed = np.flatnonzero(~case.is_random)
    batches = fixed[-1:], np.resize(fixed[::-1], len(case.data["y"]))
    gaps = (
        np.abs(np.array(_predict(posterior, case, rows)) - np.array(whole)[:, rows])
        / whole.sd[rows]
        for rows in batches
    )
    return float(np.max([gap.max() for gap in gaps]))


def _errors(found: dict[str, Moments], exact: dict[str, Moments]) -> tuple[float, float]:
    """The largest error of a mean, in exact sds, and the largest factor by which an sd is off."""
    means, sds = (_stack(found, found, part) for part in (0, 1))
    true_means, true_sds = (_stack(exact, found, part) for part in (0, 1))
    with np.errstate(divide="ignore"):
        factors = np.maximum(sds / true_sds, true_sds / sds)
    return float(np.max(np.abs(means - true_means) / true_sds)), float(factors.max())


def _gap(first: dict[str, Moments], second: dict[str, Moments], exact: dict[str, Moments]) -> float:
    gaps = [_stack(first, first, part) - _stack(second, first, part) for part in (0, 1)]
    return float(np.max(np.abs(gaps) / _stack(exact, first, 1)))


def _stack(moments: dict[str, Moments], names: Any, part: int) -> np.ndarray:
    return np.concatenate([np.ravel(moments[name][part]) for name in names])
