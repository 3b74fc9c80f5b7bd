"""`fit`: run a method, then do everything that does not depend on which method it was."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesuq._diagnostics.importance import importance_checks
from bayesuq._diagnostics.mixing import mixing_checks
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import InferenceError, InferenceWarning
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.registry import resolve_method
from bayesuq._posterior.evaluating import (
    MAX_VALUES,
    at_draws,
    block_program,
    constrained_draws,
    kept_sites,
    site_values,
)
from bayesuq._posterior.posterior import Posterior
from bayesuq._problem.arguments import Model
from bayesuq._problem.problem import Problem, build_ahead
from bayesuq._problem.summary import prediction_summary
from bayesuq._progress import showing
from bayesuq._seeds import derive_key, generator

_USUAL_DRAWS = 4000


def fit(
    model: Model,
    data: Any = None,
    method: str | Method = "nuts",
    *,
    seed: int = 0,
    target: str | None = None,
    rows: str | Sequence[str] | None = None,
    weights: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Fit a NumPyro model, and check the result.

    Args:
        model: A plain NumPyro model.
        data: Its arguments by name, as a dict or a DataFrame. Other entries are ignored.
        method: A method's name, or its settings, such as `bq.NUTS(num_draws=2000)`.
        seed: The same seed gives the same result.
        target: The observed site to predict; needed only if the model has several.
        rows: The arguments that have an entry per row; found by probing the model if not given.
        weights: (rows,) multipliers of each row's log likelihood, or the name of such a column.
        dtype: `"float64"` or `"float32"`, which is faster on networks. By default float64, except
            for a network on a GPU.
        progress: Whether to show progress bars; by default, in a terminal or a notebook.

    Raises:
        DataError: The data or a setting cannot be used.
        UnsupportedModelError: The model does something that the method cannot handle.
        InferenceError: The method found no posterior.

    Warns:
        InferenceWarning: The verdict is `"bad"`.
    """
    method = resolve_method(method)
    started = time.perf_counter()
    key = derive_key(seed, method.name)
    request = partial(_compile_ahead, method)
    problem = build_ahead(
        model, data, request, target=target, rows=rows, weights=weights, dtype=dtype
    )
    posterior = fit_problem(problem, method, key, seed=seed, label=method.name, progress=progress)
    posterior.seconds = time.perf_counter() - started
    if posterior.diagnostics.verdict == "bad":
        reasons = " ".join(posterior.diagnostics.reasons)
        warnings.warn(f"Do not trust this {method.name} fit. {reasons}", InferenceWarning, 2)
    return posterior


def _compile_ahead(method: Method, problem: Problem) -> None:
    """Most of a small fit is compilation, and one program seldom keeps two cores busy."""
    method._compile_ahead(problem)
    problem._density  # noqa: B018
    block_program(problem, site_values, sites=kept_sites(problem, _USUAL_DRAWS))
    if method._has_density and not problem._is_network:
        block_program(problem, _density_and_latents)


def fit_problem(
    problem: Problem,
    method: Method,
    key: np.ndarray,
    *,
    seed: int,
    label: str,
    progress: bool | None,
) -> Posterior:
    """`fit` on a model that has been analysed. A bad verdict is left for the caller to report."""
    started = time.perf_counter()
    with showing(progress, label):
        answer = method.run(problem, key)
    positions = _validated_positions(problem, method, answer)
    num_chains = len(answer.positions)
    kept = _kept_indices(answer, derive_key(seed, label, "resample"))
    draws, omitted = constrained_draws(problem, positions[kept])
    latents = {name: draws[name] for name in problem.layout}
    checks = (*answer.checks, *_overflow_checks(latents))
    if answer.markov:
        checks += _mixing(problem, positions[kept], latents, num_chains)
    # Linearised draws stand for predictions, not for the weights' posterior.
    if answer.log_q is not None and answer.anchors is None:
        checks += _importance(problem, positions, np.ravel(answer.log_q))
    notes = [*answer.notes]
    if answer.markov and problem._is_network:
        notes.append(
            "The model was taken for a network, so mixing was judged on its predictions. The "
            'verdict is "ok" only if its parameters mixed too.'
        )
    if omitted:
        notes.append(
            f"The deterministic {' and '.join(map(repr, omitted))} is left out of the draws, since "
            f"it would take over {MAX_VALUES:,} numbers. Use predict, or fewer draws."
        )
    anchors = None
    if answer.anchors is not None:
        index = (
            np.zeros(len(positions), int) if answer.anchor_index is None else answer.anchor_index
        )
        anchors = (np.asarray(answer.anchors), np.ravel(index)[kept])
    return Posterior(
        draws=draws,
        diagnostics=Diagnostics(checks, tuple(notes)),
        info=dict(answer.info),
        method=method.name,
        seconds=time.perf_counter() - started,
        _settings=repr(method),
        _seed=int(seed),
        _problem=problem,
        _positions=positions[kept],
        _num_chains=num_chains,
        _markov=answer.markov,
        _latent_sites=tuple(problem.layout),
        _sample_stats={name: np.ravel(stat)[kept] for name, stat in answer.sample_stats.items()},
        _anchors=anchors,
    )


def _validated_positions(problem: Problem, method: Method, answer: Approximation) -> np.ndarray:
    """All chains' positions, (draws, size)."""
    shape = np.shape(answer.positions) if isinstance(answer, Approximation) else ()
    if len(shape) != 3 or shape[2] != problem.size or 0 in shape:
        raise InferenceError(
            f"{method.name} must return an Approximation whose positions have shape "
            f"(chains, draws, {problem.size}); got {shape}."
        )
    positions = np.asarray(answer.positions).reshape(-1, problem.size)
    for name, block in problem.layout.items():
        if not np.isfinite(positions[:, block.start : block.stop]).all():
            raise InferenceError(
                f"{method.name} returned NaN or infinite values of {name!r}. Check that the "
                "posterior is proper, or try nuts."
            )
    return positions


def _kept_indices(answer: Approximation, key: np.ndarray) -> np.ndarray:
    """Which of the flattened draws to keep, chain after chain, so that weights are equal."""
    num_chains, num_drawn = np.shape(answer.positions)[:2]
    num_kept = min(answer.num_draws or num_drawn, num_drawn)
    if answer.log_weights is None:
        return (num_drawn * np.arange(num_chains)[:, None] + np.arange(num_kept)).ravel()
    log_weights = np.ravel(answer.log_weights).astype(float)
    if not np.isfinite(log_weights.max()):
        raise InferenceError("The draws' weights are NaN, infinite or all zero. Try nuts.")
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
    # Systematic resampling repeats draws as little as their weights allow.
    rng, count = generator(key), num_chains * num_kept
    points = (rng.random() + np.arange(count)) / count * cumulative[-1]
    return rng.permutation(np.searchsorted(cumulative, points))


def _overflow_checks(latents: dict[str, np.ndarray]) -> tuple[Check, ...]:
    for name, values in latents.items():
        if count := int((~np.isfinite(values)).sum()):
            reason = f"{count} values of {name!r} overflow. Give it a tighter prior, or try nuts."
            return (Check.at_most("non_finite_draws", count, 0, reason),)
    return ()


def _mixing(
    problem: Problem, positions: np.ndarray, latents: dict[str, np.ndarray], num_chains: int
) -> tuple[Check, ...]:
    def checks_on(values: dict[str, np.ndarray], on_predictions: bool) -> tuple[Check, ...]:
        chains = {name: v.reshape(num_chains, -1, *v.shape[1:]) for name, v in values.items()}
        return mixing_checks(chains, on_predictions=on_predictions)

    if not problem._is_network:
        return checks_on(latents, False)
    checks = checks_on({"prediction": at_draws(problem, prediction_summary, positions)}, True)
    # Being a network is a guess, so it may spare a fit the verdict "bad" but never earn it "ok".
    if all(c.passed for c in checks) and all(c.passed for c in checks_on(latents, False)):
        return checks
    return tuple(replace(check, certifies=False) for check in checks)


def _density_and_latents(problem: Problem, position: Any, data: Any) -> tuple[Any, list[Any]]:
    sites = problem._sites(position, data)
    # A small error in the log of a scale is a large one in the scale, so both are checked.
    bounded = [sites[name].value.ravel() for name in problem.layout if sites[name].is_bounded]
    return sum(problem._add_up(sites)), bounded


def _importance(problem: Problem, positions: np.ndarray, log_q: np.ndarray) -> tuple[Check, ...]:
    log_p, bounded = at_draws(problem, _density_and_latents, positions)
    return importance_checks(np.hstack([positions, *bounded]), log_p, log_q)
