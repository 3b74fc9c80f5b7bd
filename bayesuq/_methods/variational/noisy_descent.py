"""Minimise a noisy loss with Adam, lowering the rate each time that progress stalls.

Testing for stationarity before each decrease, and averaging the last iterates, follow Dhaka et al.
(2020), "Robust, accurate stochastic optimization for variational inference".
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import InferenceError
from bayesuq._methods.optimising.adam import adam_step, no_moments
from bayesuq._methods.variational.densities import Batching
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar

#: One draw's loss, as a hashable, traceable function of (problem, parameters, key, data).
NoisyLoss = Callable[[BoundModel, Any, Any, Any], Any]
_MAX_CHUNK = 500
_DECAY = 0.3
_DECAYS = 3
_RETRIES = 2
_GAIN_TOLERANCE = 0.1


@dataclass(frozen=True)
class StepPlan:
    """Adam's first rate, the steps between tests of progress, and the most steps in all."""

    rate: float
    window: int
    num_steps: int


class _State(NamedTuple):
    parameters: Any
    adam: Any
    gradient: Any
    # Since the window began, the sum of Adam's steps, and the sum of that sum.
    travel: Any
    total_travel: Any


class NoisyDescent:
    """One compiled chunk of steps, for `parameters` (count,).

    Adam works in the coordinates that `frame`, (count,) or (count, count), maps to parameters.
    """

    def __init__(
        self,
        bound: BoundModel,
        loss: NoisyLoss,
        batching: Batching,
        *,
        frame_shape: tuple[int, ...],
        particles: int,
    ) -> None:
        self._data, self._dtype = bound.data, bound.dtype
        self._zero_frame = np.zeros(frame_shape, self._dtype)
        examples = self._arguments(
            self._start(np.zeros(frame_shape[0])), np.zeros(2, np.uint32), self._zero_frame, 0, 1
        )
        self._program = bound.compile(
            _advance, *examples, loss=loss, batching=batching, particles=particles
        )

    def evaluate(self, parameters: np.ndarray, keys: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient, averaged over the particles that `keys` (count, 2) fix."""
        start, loss, gradient = self._start(parameters), 0.0, np.zeros(len(parameters))
        for key in keys:
            state, losses = self._program(*self._arguments(start, key, self._zero_frame, 0, 1))
            loss, gradient = loss + np.asarray(losses)[0], gradient + np.asarray(state.gradient)
        return float(loss / len(keys)), gradient / len(keys)

    def minimise(
        self, parameters: np.ndarray, key: np.ndarray, frame: np.ndarray, schedule: StepPlan
    ) -> tuple[np.ndarray, tuple[Check, ...], dict[str, float]]:
        """The last window's average parameters, checks on convergence, and figures on the run."""
        window = max(1, min(schedule.window, schedule.num_steps // 8))
        # Noise alone gives a drift of 1 / sqrt(window), and this is the largest of many.
        allowed_drift = min(0.5, 0.1 + 4.5 / np.sqrt(window))
        state, frame = self._start(parameters), frame.astype(self._dtype)
        rate, decays, steps, retries = schedule.rate, _DECAYS, 0, _RETRIES
        previous, gain, drift, average = np.inf, np.inf, np.inf, parameters
        with bar("optimising", schedule.num_steps) as advance:
            while steps + window <= schedule.num_steps:
                following, losses = self._run_window(state, key, frame, rate, window, advance)
                if _diverged(losses):
                    if not retries:
                        raise InferenceError(
                            "The ELBO or its gradient turned NaN or diverged, even with smaller "
                            "steps. Give each latent a prior, and a guide, whose support keeps "
                            "the model defined, and standardise inputs that may overflow."
                        )
                    rate, retries = rate / 10, retries - 1
                    continue
                lag = apply_frame(frame, np.asarray(following.total_travel) / window)
                average, state = np.asarray(state.parameters) - rate * lag, following
                steps += window
                # A steady pull too weak to show in the noisy loss still shows in the steps.
                drift = np.abs(np.asarray(state.travel)).max() / window
                error = np.sqrt(np.sum(np.diff(losses) ** 2)) / window
                gain, previous = max(0, previous - losses.mean() - 2 * error), losses.mean()
                stalled = gain <= _GAIN_TOLERANCE and drift <= allowed_drift
                if stalled and not decays:
                    break
                if decays and (stalled or schedule.num_steps - steps < (decays + 2) * window):
                    rate, decays = rate * _DECAY, decays - 1
        remedy = "Raise num_steps, standardise the inputs, or use another method."
        checks = (
            Check.at_most(
                "converged",
                gain,
                _GAIN_TOLERANCE,
                f"The ELBO had not converged after {steps} steps: it rose by at least {gain:.3g} "
                f"over the last {window}. {remedy}",
            ),
            Check.at_most(
                "drift",
                drift,
                allowed_drift,
                f"The optimiser had not converged after {steps} steps: a parameter was still "
                f"moving one way at {drift:.0%} of full speed. {remedy}",
            ),
        )
        return average, checks, {"elbo": -float(previous), "num_steps": steps}

    def _run_window(
        self,
        state: _State,
        key: np.ndarray,
        frame: np.ndarray,
        rate: float,
        window: int,
        advance: Callable[[int], object],
    ) -> tuple[_State, np.ndarray]:
        zeros = np.zeros(len(frame), self._dtype)
        state = state._replace(travel=zeros, total_travel=zeros)
        losses, done, chunk = np.empty(window), 0, 4
        while done < window:
            count, began = min(chunk, window - done), time.perf_counter()
            state, values = self._program(*self._arguments(state, key, frame, rate, count))
            losses[done : done + count] = np.asarray(values)[:count]
            done += count
            advance(count)
            if not (np.isfinite(losses[:done]).all() and np.isfinite(state.parameters).all()):
                return state, np.full(window, np.nan)
            # Keys follow the step count, so the chunks' lengths change nothing.
            if time.perf_counter() - began < 0.1:
                chunk = min(4 * chunk, _MAX_CHUNK)
        return state, losses

    def _start(self, parameters: np.ndarray) -> _State:
        adam = no_moments(len(parameters), self._dtype)
        return _State(parameters.astype(self._dtype), adam, adam.mu, adam.mu, adam.mu)

    def _arguments(
        self, state: _State, key: np.ndarray, frame: np.ndarray, rate: float, count: int
    ) -> tuple[Any, ...]:
        return state, key, frame, self._dtype.type(rate), np.int32(count), self._data


def _diverged(losses: np.ndarray) -> bool:
    """Whether a window's losses are NaN, or rose by orders of magnitude from where it began."""
    first = losses[:10]
    return not losses.mean() <= first.max() + 100 * (1 + np.abs(first).max())


def apply_frame(frame: Any, vector: Any) -> Any:
    """A diagonal (count,) or dense (count, count) `frame` times `vector` (count,)."""
    return frame * vector if frame.ndim == 1 else frame @ vector


def _advance(
    bound: BoundModel,
    state: _State,
    key: Any,
    frame: Any,
    rate: Any,
    count: Any,
    data: Any,
    *,
    loss: NoisyLoss,
    batching: Batching,
    particles: int,
) -> tuple[_State, Any]:
    def particle(parameters: Any, key: Any) -> Any:
        draw_key, rows_key, augment_key = jax.random.split(key, 3)
        rows = batching.size and jax.random.randint(
            rows_key, (batching.size,), 0, bound.num_rows or 0
        )
        return loss(bound, parameters, draw_key, batching.view(bound, data, rows, augment_key))

    def mean_loss(parameters: Any, key: Any) -> Any:
        return jax.vmap(particle, (None, 0))(parameters, jax.random.split(key, particles)).mean()

    def step(index: Any, carry: tuple[_State, Any]) -> tuple[_State, Any]:
        state, losses = carry
        step_key = jax.random.fold_in(key, state.adam.count)
        value, gradient = jax.value_and_grad(mean_loss)(state.parameters, step_key)
        update, moments = adam_step(apply_frame(frame.T, gradient), state.adam)
        parameters = state.parameters - rate * apply_frame(frame, update)
        travel = state.travel + update
        state = _State(parameters, moments, gradient, travel, state.total_travel + travel)
        return state, losses.at[index].set(value)

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros(_MAX_CHUNK, rate.dtype)))
