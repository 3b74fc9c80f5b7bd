"""What the stochastic-gradient samplers share: their settings, their run and their checks."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.optimising.objective import site_at
from bayesuq._methods.optimising.scales import has_minibatches
from bayesuq._methods.sampling.langevin import Augment, Dynamics, Schedule, Walk
from bayesuq._methods.sampling.langevin_tuning import start_walkers, warm_up
from bayesuq._methods.sampling.tempering import require_between, temperature_notes
from bayesuq._model.bound import BoundModel
from bayesuq._model.minibatches import require_minibatches
from bayesuq._progress import bar

_BATCH_SIZE = 128
_STEPS_PER_DRAW = 20
_TEMPERATURE_TOLERANCE = 0.2
_MAX_FAULTY_SHARE = 1e-4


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

    def _schedule(self, num_steps: int, num_draws: int) -> Schedule:
        return Schedule.constant(num_steps, num_draws)

    def _sample(self, bound: BoundModel, key: np.ndarray, friction: float) -> Approximation:
        # Overdamped dynamics count time in squares of the integrator's step.
        power = 2 if friction == np.inf else 1
        dynamics = Dynamics(
            bound, self._batch_size(bound), self.augment, friction, self.temperature
        )
        walkers = start_walkers(dynamics, key, self.num_chains, precondition=self.precondition)
        with bar("warm-up", self.num_chains * self.num_warmup) as progress:
            warm_up(
                dynamics,
                walkers,
                self.num_warmup,
                progress,
                step_size=self.step_size and self.step_size ** (1 / power),
                precondition=self.precondition,
            )
        num_draws = self.num_draws or (250 if bound.treatment.train_stochastically else 1000)
        schedule = self._schedule(self.num_steps or _STEPS_PER_DRAW * num_draws, num_draws)
        with bar("sampling", self.num_chains * len(schedule.factors)) as progress:
            walk = dynamics.advance(walkers, schedule, progress)

        faults = (walk.faults > 0) & schedule.counted
        sizes = np.outer([walker.step_size for walker in walkers], schedule.factors[schedule.kept])
        step_size = walkers[0].step_size ** power
        rows = f"batches of {dynamics.batch_size} rows" if dynamics.batch_size else "all rows"
        rows += "" if walkers[0].anchor is None else ", with control variates"
        note = f"Gradients came from {rows}; the step size was {step_size:.3g}."
        return Approximation(
            walk.positions,
            markov=True,
            sample_stats={
                "step_size": sizes**power,
                "diverging": np.diff(faults.cumsum(axis=1)[:, schedule.kept], prepend=0) > 0,
            },
            checks=(*_temperature_checks(bound, walk), _fault_check(faults, schedule)),
            notes=(*temperature_notes(self.temperature), note),
            info={"step_size": step_size, "num_steps": len(schedule.factors)},
        )

    def _batch_size(self, bound: BoundModel) -> int | None:
        """Rows in each minibatch, or `None` for all of them."""
        for setting in "batch_size", "augment":
            if getattr(self, setting) is not None:
                require_minibatches(bound, f"{type(self).__name__}'s {setting}")
        size = self.batch_size or _BATCH_SIZE
        return size if size < (bound.num_rows or 0) and has_minibatches(bound) else None


def _temperature_checks(bound: BoundModel, walk: Walk) -> tuple[Check, ...]:
    """Whether the draws are too wide or too narrow, which R-hat and ESS cannot see.

    Under the posterior, each coordinate's covariance with the gradient is -1. Minus that covariance
    is its configurational temperature: for a Gaussian, its variance over the true one. Each step's
    minibatch is drawn after its position, so minibatch gradients estimate it without bias.
    """
    level, pull, product, _ = np.moveaxis(walk.moments, 2, 0)
    estimates = (level.mean(axis=1, keepdims=True) * pull - product).reshape(-1, bound.size)
    temperatures, count = estimates.mean(axis=0), len(estimates)
    overall = temperatures.mean()
    checks = [_temperature_check("temperature", "The draws", overall, _TEMPERATURE_TOLERANCE)]
    if not bound.treatment.train_stochastically and count > 1:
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


def _fault_check(faults: np.ndarray, schedule: Schedule) -> Check:
    share = faults[:, schedule.counted].mean()
    reason = (
        f"{faults.sum()} steps ({share:.2%}) met an undefined density or a gradient too steep for "
        "the step size. Lower step_size, write hierarchies non-centred, or use nuts."
    )
    return Check.at_most("divergences", share, _MAX_FAULTY_SHARE, reason)
