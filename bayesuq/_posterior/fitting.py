"""Run a method, then do everything that does not depend on which method it was."""

import time
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from bayesuq._analysis.few_rows import few_rows
from bayesuq._analysis.identity import signature
from bayesuq._diagnostics.importance import resample
from bayesuq._diagnostics.mixing import mixing_checks
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import InferenceError
from bayesuq._methods.base import Approximation, Method, prepared, working_model
from bayesuq._methods.density_checks import Checked, check_importance, check_modes
from bayesuq._methods.optimising.given_weights import given_weight_checks
from bayesuq._methods.optimising.initial_weights import given_weights
from bayesuq._methods.problem import as_problem
from bayesuq._methods.relabelling import relabelled
from bayesuq._methods.second_opinion import second_opinion
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions, prediction_summary
from bayesuq._model.gaps import gap_notes
from bayesuq._posterior.dimensions import dimensions_of
from bayesuq._posterior.discrete_draws import with_discrete_draws
from bayesuq._posterior.draws import Draws, has_deterministic, site_draws
from bayesuq._posterior.record import FitState
from bayesuq._progress import showing
from bayesuq._rewriting.discrete import summed_out
from bayesuq._rewriting.training import training_notes
from bayesuq._runtime.allocator import keeping_freed_memory
from bayesuq._seeds import derive_key, generator


def fit_bound(
    bound: BoundModel,
    method: Method,
    key: np.ndarray,
    *,
    seed: int,
    label: str,
    progress: bool | None,
) -> FitState:
    """`fit` on a model that has been analysed. A bad verdict is left for the caller to report."""
    started = time.perf_counter()
    bound = prepared(method, bound)
    if bound.structure.discrete and method.name != "prior":
        inner = summed_out(bound)
        state = fit_bound(inner, method, key, seed=seed, label=label, progress=progress)
        state = with_discrete_draws(state, bound, derive_key(seed, label, "discrete"))
        return replace(state, seconds=time.perf_counter() - started)
    given, bound = bound, working_model(method, bound)
    memory = keeping_freed_memory if bound.treatment.train_stochastically else nullcontext
    with showing(progress, label), memory():
        answer = method.run(as_problem(bound), key)
    _require_positions(bound, method, answer)
    answer = answer if method.name == "prior" else relabelled(bound, answer)
    positions = np.reshape(answer.positions, (-1, bound.size))
    num_chains = len(answer.positions)
    kept = _kept_indices(answer, derive_key(seed, label, "resample"))
    draws = _kept_draws(answer, positions, kept)
    values, omissions = site_draws(given if has_deterministic(given) else bound, draws)
    latents = {name: values[name] for name in bound.layout}
    checks = (*answer.checks, *_overflow_checks(latents))
    prediction_checks: tuple[Check, ...] = ()
    if answer.markov:
        of_parameters, of_predictions = _mixing(bound, draws.positions, latents, num_chains)
        # A short trajectory only slows a chain, which the predictions' own checks would show.
        kept_checks = tuple(check for check in checks if check.name != "tree_depth")
        prediction_checks = of_predictions and kept_checks + of_predictions
        checks += of_parameters
    if not isinstance(answer, Checked) and method.name != "prior":
        # Linearised draws stand for predictions, not for the weights' posterior.
        if answer.log_q is not None and answer.anchors is None:
            checks += check_importance(bound, positions, np.ravel(answer.log_q))[0]
        opinion_key = derive_key(seed, label, "second opinion")
        checks, opinions = second_opinion(bound, draws.positions, checks, opinion_key)
        answer = replace(answer, notes=(*answer.notes, *opinions))
        if Diagnostics(checks).verdict == "ok":
            # Draws that only serve the checks count too, unless they have weights.
            seen = positions if answer.log_weights is None else draws.positions
            checks += (check_modes(bound, seen, answer, derive_key(seed, label, "modes")),)
    notes = [*gap_notes(bound.arguments, bound.structure), *answer.notes, *training_notes(bound)]
    notes += _doubts_on_start(bound, checks, derive_key(seed, label, "start"))
    notes += [bound.treatment.reason] if bound.treatment.reason else []
    return FitState(
        values=values,
        diagnostics=Diagnostics(checks, (*notes, *omissions), prediction_checks),
        info=dict(answer.info),
        method=method.name,
        seconds=time.perf_counter() - started,
        settings=repr(method),
        seed=int(seed),
        bound=given,
        draws=draws,
        signature=signature(few_rows(bound), draws.positions),
        dimensions=dimensions_of(given, draws.positions[0]),
        latent_sites=tuple(bound.layout),
    )


def _doubts_on_start(bound: BoundModel, checks: tuple[Check, ...], key: np.ndarray) -> list[str]:
    """A method that moves on from trained weights may mend them, but the user should know."""
    if not bound.treatment.is_trained or any(c.name.startswith("weights_") for c in checks):
        return []
    found = given_weight_checks(bound, np.nan_to_num(given_weights(bound)), key)
    return [check.reason for check in found if not check.passed][:1]


def _kept_draws(answer: Approximation, positions: np.ndarray, kept: np.ndarray) -> Draws:
    anchors = index = log_q = None
    if answer.anchors is not None:
        anchors, index = np.asarray(answer.anchors), np.zeros(len(kept), int)
        index = index if answer.anchor_index is None else np.ravel(answer.anchor_index)[kept]
    elif answer.log_q is not None and answer.log_weights is None:
        log_q = np.ravel(answer.log_q)[kept]
    stats = {name: np.ravel(stat)[kept] for name, stat in answer.sample_stats.items()}
    if answer.log_weights is not None or len(kept) < len(positions):  # Else spare a large copy.
        positions = positions[kept]
    return Draws(positions, len(answer.positions), answer.markov, anchors, index, stats, log_q)


def _require_positions(bound: BoundModel, method: Method, answer: Approximation) -> None:
    shape = np.shape(answer.positions) if isinstance(answer, Approximation) else ()
    if len(shape) != 3 or shape[2] != bound.size or 0 in shape:
        raise InferenceError(
            f"{method.name} must return an Approximation whose positions have shape "
            f"(chains, draws, {bound.size}); got {shape}."
        )
    positions = np.asarray(answer.positions).reshape(-1, bound.size)
    for name, block in bound.layout.items():
        if not np.isfinite(positions[:, block.start : block.stop]).all():
            raise InferenceError(
                f"{method.name} returned NaN or infinite values of {name!r}. Check that the "
                "posterior is proper, or try nuts."
            )


def _kept_indices(answer: Approximation, key: np.ndarray) -> np.ndarray:
    """Which of the flattened draws to keep, chain after chain, so that weights are equal."""
    num_chains, num_drawn = np.shape(answer.positions)[:2]
    num_kept = min(answer.num_draws or num_drawn, num_drawn)
    if answer.log_weights is None:
        return (num_drawn * np.arange(num_chains)[:, None] + np.arange(num_kept)).ravel()
    log_weights = np.ravel(answer.log_weights).astype(float)
    if not np.isfinite(log_weights.max()):
        raise InferenceError("The draws' weights are NaN, infinite or all zero. Try nuts.")
    return resample(np.exp(log_weights - log_weights.max()), num_chains * num_kept, generator(key))


def _overflow_checks(latents: dict[str, np.ndarray]) -> tuple[Check, ...]:
    for name, values in latents.items():
        if count := int((~np.isfinite(values)).sum()):
            reason = f"{count} values of {name!r} overflow. Give it a tighter prior, or try nuts."
            return (Check.at_most("non_finite_draws", count, 0, reason),)
    return ()


def _mixing(
    bound: BoundModel, positions: np.ndarray, latents: dict[str, np.ndarray], num_chains: int
) -> tuple[tuple[Check, ...], tuple[Check, ...]]:
    """The checks for the verdict; and those on predictions, if the parameters' do not all pass."""

    def checks_on(values: dict[str, np.ndarray], on_predictions: bool) -> tuple[Check, ...]:
        chains = {name: v.reshape(num_chains, -1, *v.shape[1:]) for name, v in values.items()}
        return mixing_checks(chains, on_predictions=on_predictions)

    def on_predictions() -> tuple[Check, ...]:
        summary = at_positions(few_rows(bound), prediction_summary, positions)
        return checks_on({"prediction": summary}, True)

    if bound.treatment.interpret_parameters:
        checks = checks_on(latents, False)
        may_differ = bound.structure.target and not all(check.passed for check in checks)
        return checks, on_predictions() if may_differ else ()
    checks = on_predictions()
    # Being a network is a guess, so it may spare a fit the verdict "bad" but never earn it "ok".
    if all(c.passed for c in checks) and all(c.passed for c in checks_on(latents, False)):
        return checks, ()
    return tuple(replace(check, certifies=False) for check in checks), checks
