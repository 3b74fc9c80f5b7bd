"""What the stochastic-gradient samplers share: their settings, their run and their checks."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from bayesuq._analysis.minibatches import require_minibatches
from bayesuq._diagnostics.mixing import cannot_certify
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.optimising.objective import site_at
from bayesuq._methods.optimising.scales import has_minibatches
from bayesuq._methods.sampling.chains import Chains, Progress, evenly_spaced
from bayesuq._methods.sampling.langevin import Augment, LangevinControls, LangevinKernel
from bayesuq._methods.sampling.langevin_tuning import LangevinTuning, NetworkLangevinTuning
from bayesuq._methods.sampling.tails import tail_checks
from bayesuq._methods.sampling.temperature import require_between, temperature_notes
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar

_BATCH_SIZE = 128
_STEPS_PER_DRAW = 20
_TEMPERATURE_TOLERANCE = 0.2
_MAX_FAULTY_SHARE = 1e-4
_NUM_SEGMENTS = 8


class StepSchedule(NamedTuple):
    """What each step after warm-up does.

    Attributes:
        factors: (steps,) multiply the step size.
        heated: (steps,) whether noise is injected.
        counted: (steps,) whether the step belongs to the sample.
        kept: (draws,) the increasing numbers of the steps that are stored.
    """

    factors: np.ndarray
    heated: np.ndarray
    counted: np.ndarray
    kept: np.ndarray


@dataclass(frozen=True, kw_only=True)
class StochasticGradientSampler(Method):
    """The settings of `SGLD`, which documents them, and of its relatives."""

    num_draws: int | None = None
    num_steps: int | None = None
    num_warmup: int = 3000
    num_chains: int = 4
    batch_size: int | None = None
    step_size: float | None = None
    precondition: bool = True
    temperature: float = 1.0
    augment: Augment | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(self, "temperature", 0)
        if self.step_size is not None:
            require_between(self, "step_size", 0)
        owner = type(self).__name__
        if not isinstance(self.precondition, bool):
            raise DataError(
                f"{owner}'s precondition must be True or False; got {self.precondition!r}."
            )
        if not (self.augment is None or callable(self.augment)):
            raise DataError(
                f"{owner}'s augment must be a function of (key, batch); got {self.augment!r}."
            )

    def _schedule(self, num_steps: int, num_draws: int) -> StepSchedule:
        every = np.ones(max(num_steps, num_draws), bool)
        return StepSchedule(every * 1.0, every, every, evenly_spaced(len(every), num_draws))

    def _sample(self, bound: BoundModel, key: np.ndarray, friction: float) -> Approximation:
        # Overdamped dynamics count time in squares of the integrator's step.
        power = 2 if friction == np.inf else 1
        kind = NetworkLangevinTuning if bound.treatment.train_stochastically else LangevinTuning
        tuning = kind(friction, self.step_size and self.step_size ** (1 / power), self.precondition)
        kernel = LangevinKernel(self._batch_size(bound), self.augment)
        chains = tuning.start(bound, kernel, key, self.num_chains, self.temperature)
        with bar("warm-up", self.num_chains * self.num_warmup) as progress:
            tuning.warm_up(chains, self.num_warmup, progress)
        num_draws = self.num_draws or tuning.num_draws
        schedule = self._schedule(self.num_steps or _STEPS_PER_DRAW * num_draws, num_draws)
        with bar("sampling", self.num_chains * len(schedule.factors)) as progress:
            positions, faults, temperatures = _follow(chains, schedule, friction, progress)

        sizes = np.outer([c.step_size for c in chains.members], schedule.factors[schedule.kept])
        step_size = chains.members[0].step_size ** power
        rows = f"batches of {kernel.batch_size} rows" if kernel.batch_size else "all rows"
        rows += "" if chains.members[0].anchor is None else ", with control variates"
        note = f"Gradients came from {rows}; the step size was {step_size:.3g}."
        # Single weights of a network go unjudged only if the chains could not be "ok" anyway.
        is_loose = kind is NetworkLangevinTuning and cannot_certify(positions)
        checks = _temperature_checks(bound, temperatures, each=not is_loose)
        checks += (_fault_check(faults, schedule),)
        if not is_loose:
            checks += tail_checks(bound, self.temperature, positions)
        return Approximation(
            positions,
            markov=True,
            sample_stats={
                "step_size": sizes**power,
                "diverging": np.diff(faults.cumsum(axis=1)[:, schedule.kept], prepend=0) > 0,
            },
            abandoned=chains.abandoned,
            checks=checks,
            notes=(*temperature_notes(self.temperature), note),
            info={
                "step_size": step_size,
                "num_steps": len(schedule.factors),
                "temperature": self.temperature,
            },
        )

    def _batch_size(self, bound: BoundModel) -> int | None:
        """Rows in each minibatch, or `None` for all of them."""
        for setting in "batch_size", "augment":
            if getattr(self, setting) is not None:
                require_minibatches(bound, f"{type(self).__name__}'s {setting}")
        size = self.batch_size or _BATCH_SIZE
        return size if size < (bound.num_rows or 0) and has_minibatches(bound) else None


def _follow(
    chains: Chains, schedule: StepSchedule, friction: float, progress: Progress
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The draws, which steps were faulty, and (estimates, size) configurational temperatures.

    Under the posterior, each coordinate's covariance with the gradient is -1. Minus that covariance
    is its configurational temperature: for a Gaussian, its variance over the true one. Each step's
    minibatch is drawn after its position, so minibatch gradients estimate it without bias. Every
    chain gives an estimate in each of a few segments, and their spread shows the error.
    """
    factors, heated, counted, kept = schedule
    count, size = len(chains.members), chains.bound.size
    positions = np.empty((count, len(kept), size), chains.bound.dtype)
    faults = np.empty((count, len(factors)), bool)
    segments = np.array_split(np.flatnonzero(counted), min(_NUM_SEGMENTS, counted.sum()))
    origin, parts = np.zeros((count, size)), []
    for start, stop in pairwise([0, *(int(segment[-1]) + 1 for segment in segments)]):
        steps, draws = slice(start, stop), slice(*np.searchsorted(kept, [start, stop]))
        weights = counted[steps] / counted[steps].sum()
        controls = LangevinControls(friction, weights, factors[steps], heated[steps])
        trace = chains.advance(stop - start, controls, progress, kept=kept[draws] - start)
        positions[:, draws] = trace.positions
        faults[:, steps] = sum(trace.statistics.values()) * counted[steps]
        level, slope, product, _ = trace.state.moments.swapaxes(0, 1)
        parts.append([level + origin, slope, product + origin * slope])
        origin = origin + trace.state.position
    level, slope, product = np.swapaxes(parts, 0, 1)
    return positions, faults, (level.mean(axis=0) * slope - product).reshape(-1, size)


def _temperature_checks(
    bound: BoundModel, estimates: np.ndarray, *, each: bool
) -> tuple[Check, ...]:
    """Whether the draws are too wide or too narrow, which R-hat and ESS cannot see."""
    temperatures, count = estimates.mean(axis=0), len(estimates)
    overall = temperatures.mean()
    checks = [_temperature_check("temperature", "The draws", overall, _TEMPERATURE_TOLERANCE)]
    if each and count > 1:
        chance = stdtrit(count - 1, 1 - 0.005 / bound.size) / np.sqrt(count)
        bounds = _TEMPERATURE_TOLERANCE + np.minimum(chance * estimates.std(axis=0, ddof=1), 0.4)
        worst = int(np.argmax(np.abs(temperatures - 1) - bounds))
        subject = f"The draws of {site_at(bound, worst)!r}"
        checks.append(
            _temperature_check("worst_temperature", subject, temperatures[worst], bounds[worst])
        )
    return tuple(checks)


def _temperature_check(name: str, subject: str, temperature: float, bound: float) -> Check:
    fault = (
        "wide. Lower step_size or raise batch_size"
        if temperature > 1
        else "narrow. Raise num_steps or batch_size"
    )
    reason = (
        f"{subject} have a configurational temperature of {temperature:.2f} where the posterior's "
        f"is 1, so they are too {fault}, or use nuts."
    )
    return Check.at_most(f"{name}_error", abs(temperature - 1), bound, reason)


def _fault_check(faults: np.ndarray, schedule: StepSchedule) -> Check:
    share = faults[:, schedule.counted].mean()
    reason = (
        f"{faults.sum()} steps ({share:.2%}) met an undefined density or a gradient too steep for "
        "the step size. Lower step_size, write hierarchies non-centred, or use nuts."
    )
    return Check.at_most("divergences", share, _MAX_FAULTY_SHARE, reason)
