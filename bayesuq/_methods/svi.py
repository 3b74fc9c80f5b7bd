"""Stochastic variational inference with any NumPyro guide."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import numpy as np
from numpyro.infer.autoguide import AutoLaplaceApproximation

from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation
from bayesuq._methods.laplace import Laplace
from bayesuq._methods.lifting import RewritingMethod
from bayesuq._methods.mean_field import MeanField
from bayesuq._methods.problem import Problem, as_problem, bound_model
from bayesuq._methods.variational.densities import Augment, Batching
from bayesuq._methods.variational.gaussian_family import importance_plan, plain_schedule
from bayesuq._methods.variational.noisy_descent import NoisyDescent, StepPlan
from bayesuq._methods.variational.warm_start import warm_start
from bayesuq._model.bound import BoundModel
from bayesuq._model.guides import Guide, build
from bayesuq._runtime.blocks import map_blocks
from bayesuq._seeds import split_key

_PARTICLES = 16
_MAX_WHITENED = 400
_DRAW_BLOCK = 100


@dataclass(frozen=True, kw_only=True)
class SVI(RewritingMethod):
    """Fit a NumPyro guide by maximising the ELBO.

    From Hoffman et al. (2013), "Stochastic variational inference", with the gradients of Kingma and
    Welling (2014). No step size is needed: L-BFGS on fixed draws brings the guide near its optimum,
    and Adam finishes in coordinates whitened by the ELBO's curvature.

    Attributes:
        guide: An autoguide (its class, an instance, or a function from the model to one), or a
            function of the model's arguments that uses `numpyro.param`. It is never changed. The
            default is the family of `AutoNormal`, fitted as `MeanField` fits it.
        num_draws: Draws to keep.
        num_steps: The most optimiser steps; it stops sooner once it has converged. By default
            20,000.
        batch_size: Rows that each draw of the parameters is evaluated on; by default all.
        augment: A JAX function of `(key, batch)` that returns the batch, a dict of the per-row
            arguments, randomly changed.
        reparameterize: As for `MeanField`, with the default guide alone.
        marginalize: Likewise.

    Examples:
        >>> from numpyro.infer.autoguide import AutoMultivariateNormal
        >>> bq.fit(model, train, bq.SVI(guide=AutoMultivariateNormal)).diagnostics.verdict
        'ok'
    """

    name = "svi"
    guide: Callable[..., Any] | None = None
    num_draws: int = 1000
    num_steps: int | None = None
    batch_size: int | None = None
    augment: Augment | None = None
    reparameterize: bool = False
    marginalize: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.guide is None or callable(self.guide)):
            raise DataError(
                "SVI's guide must be a NumPyro autoguide, such as AutoNormal, or a function; "
                f"got {self.guide!r}."
            )
        if self.guide is not None and (self.reparameterize or self.marginalize):
            raise DataError(
                "A guide is written for the model's own sites, so SVI cannot rewrite them. Leave "
                "reparameterize and marginalize off, or use full_rank."
            )

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem)
        batching = Batching.checked(bound, self.batch_size, self.augment)
        if self.guide is None:
            shared = {field.name: getattr(self, field.name) for field in fields(MeanField)}
            result = MeanField(**shared).run(problem, key)
            return replace(result, notes=("The guide is mean-field, by default.", *result.notes))
        source = build(bound, self.guide)
        if isinstance(source, AutoLaplaceApproximation):
            return self._laplace(bound, key, batching)

        start_key, warm_key, anneal_key, draw_key = split_key(key, 4)
        dtype, adam_alone = bound.dtype, bound.treatment.train_stochastically
        if not adam_alone:
            bound = bound.astype("float64")  # Line searches and curvature need the digits.
        guide = Guide.read(bound, source, start_key)
        parameters = guide.initial
        count, schedule = len(parameters), plain_schedule(bound, batching, self.num_steps)
        frame: np.ndarray
        if adam_alone:
            frame, steps = np.ones(count), 0
            descent = NoisyDescent(bound, guide, batching, frame_shape=frame.shape, particles=2)
        else:
            frame = np.eye(count) if count <= _MAX_WHITENED else np.ones(count)
            descent = NoisyDescent(
                bound, guide, batching, frame_shape=frame.shape, particles=_PARTICLES
            )
            # A full-rank guide has no optimum on fewer draws than the model has parameters.
            keys = split_key(warm_key, 2 * int(np.clip(bound.size // 8, 2, 8)))
            budget = schedule.num_steps // 2
            parameters, frame, steps = warm_start(descent, parameters, frame, keys, budget)
            # Averaging over 50 passes leaves the minibatches' noise at about 0.15 sd.
            passes = 50 * (bound.num_rows or 0) / (batching.size or np.inf) / _PARTICLES
            window = int(max(200 if frame.ndim == 2 else 500, passes))
            total = self.num_steps or max(schedule.num_steps, 16 * window)
            schedule = StepPlan(0.03 if frame.ndim == 2 else schedule.rate, window, total - steps)
        parameters, checks, info = descent.minimise(parameters, anneal_key, frame, schedule)

        checked, notes = importance_plan(bound, batching, self.num_draws)
        if not guide.has_density:
            checked, notes = None, ("Pareto k is left out: the guide's density is not known.",)
        elif not guide.reaches_support:
            checked, notes = None, ("Pareto k is left out: the guide misses part of a support.",)
        positions, log_q = _draw(bound, guide, parameters, draw_key, checked or self.num_draws)
        return Approximation(
            positions.astype(dtype)[None],
            log_q=log_q[None] if checked else None,
            num_draws=self.num_draws,
            checks=checks,
            notes=notes,
            info={**info, "num_steps": info["num_steps"] + steps},
        )

    def _laplace(self, bound: BoundModel, key: np.ndarray, batching: Batching) -> Approximation:
        """That guide is a point while it is trained, and takes its Hessian without weights."""
        if batching != Batching():
            raise DataError(
                "AutoLaplaceApproximation takes neither batch_size nor augment. Drop them."
            )
        result = Laplace(num_draws=self.num_draws, reparameterize=False, marginalize=False).run(
            as_problem(bound), key
        )
        note = "AutoLaplaceApproximation was fitted by the method laplace."
        return replace(result, notes=(note, *result.notes))


def _draw(
    bound: BoundModel, guide: Guide, parameters: np.ndarray, key: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Positions (count, size) and their log densities (count,)."""
    flat, keys = parameters.astype(bound.dtype), split_key(key, count)
    example = keys[np.zeros(_DRAW_BLOCK, int)]
    program = bound.compile(_draw_block, flat, example, bound.data, quick=True, guide=guide)
    return map_blocks(lambda part: program.numpy(flat, keys[part], bound.data), count, _DRAW_BLOCK)


def _draw_block(bound: BoundModel, flat: Any, keys: Any, data: Any, *, guide: Guide) -> Any:
    return jax.vmap(lambda key: guide.draw(bound, flat, key, data))(keys)
