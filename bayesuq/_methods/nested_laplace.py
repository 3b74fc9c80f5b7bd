"""Laplace's method for a model's Gaussian effects, inside an integral over its hyperparameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from scipy import special

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.findings import listed
from bayesuq._analysis.starts import reference_position, starting_from
from bayesuq._conditioning.field_terms import probes_of
from bayesuq._conditioning.precision import Sparsity
from bayesuq._conditioning.sparse import Pattern
from bayesuq._diagnostics.importance import (
    CHECK_DRAWS,
    resample,
    smoothed_log_weights,
)
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.nuts import NUTS
from bayesuq._methods.optimising.hyperparameters import peak
from bayesuq._methods.particles.hyperparameter_integral import (
    draw_log_weights,
    integrate,
    weight_checks,
)
from bayesuq._methods.particles.proposals import StudentT
from bayesuq._methods.problem import Problem, as_problem, bound_model
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.integrated import without_effects
from bayesuq._rewriting.latent_field import LatentField, field_layouts
from bayesuq._rewriting.markov_fields import field_priors
from bayesuq._rewriting.pipeline import Pipeline, rewritten
from bayesuq._rewriting.sparse_field import SparseField
from bayesuq._seeds import generator

_MAX_HYPERPARAMETERS = 30
_FEW_EFFECTS, _MAX_DENSE, _MAX_COLOURED = 100, 1000, 20_000
# The numbers drawn at one point, all of which are held until the end.
_MAX_DRAWN = 16_000
_MIN_POINTS = 100
_FEWEST_TO_FINISH, _FINISHING_WARMUP = 1000, 300


@dataclass(frozen=True, kw_only=True)
class NestedLaplace(Method):
    """For hierarchies and series with Gaussian effects, as INLA (Rue et al. 2009) and TMB fit them.

    Given the few other sites, the hyperparameters, the effects are approximated by a Gaussian at
    their mode. The hyperparameters are integrated over by importance sampling. The weights also
    correct the Gaussians, and decide the verdict. `posterior.info["log_evidence"]` is then the
    log marginal likelihood.

    Attributes:
        num_draws: Draws to keep, resampled by their weights.
        num_points: Values of the hyperparameters at which the effects are approximated.
        finish: Whether short NUTS chains correct the draws if the weights cannot, as with hundreds
            of effects that each have few counts. It needs 1,000 draws or more.

    Examples:
        >>> def grouped(y):
        ...     spread = numpyro.sample("spread", dist.HalfNormal(2))
        ...     with numpyro.plate("groups", len(y)):
        ...         effect = numpyro.sample("effect", dist.Normal(0, spread))
        ...         numpyro.sample("obs", dist.Normal(effect, 1), obs=y)
        >>> bq.fit(grouped, {"y": [-3.0, 0.5, 1.0, 4.0]}, bq.NestedLaplace()).diagnostics.verdict
        'ok'
    """

    name: ClassVar[str] = "nested_laplace"

    num_draws: int = 2000
    num_points: int = 1000
    finish: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_points < _MIN_POINTS:
            raise DataError(
                f"NestedLaplace's num_points must be at least {_MIN_POINTS}; got {self.num_points}."
            )

    @property
    def _takes_padding(self) -> bool:
        return True

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound = bound_model(problem).astype("float64")
        # Two at least, which the test of the sparsity needs.
        per_point = max(-(-max(CHECK_DRAWS, self.num_draws) // self.num_points), 2)
        field, start, mode, notes = _choose_field(bound, per_point)
        per_point = field.noise_shape[0]
        centre, covariance, mode = peak(field, start, mode)
        field = field.centred_on_mean(centre, mode)
        may_finish = self.finish and self.num_draws >= _FEWEST_TO_FINISH
        found, log_q = integrate(
            field, self.num_points, StudentT(centre, covariance), mode, key, may_finish
        )
        by_laplace = np.array([e.log_marginal for e in found]) - log_q
        log_weights = draw_log_weights(found, log_q)
        checks = weight_checks(log_weights, np.isinf(by_laplace))
        positions = np.concatenate([e.positions for e in found])
        if may_finish and not all(check.passed for check in checks):
            weights = np.repeat(np.exp(by_laplace - by_laplace.max()), per_point)
            chosen = positions[resample(weights, self.num_draws, generator(key))]
            return self._finished(bound, chosen, notes, key)
        evidence: Any = float(special.logsumexp(log_weights) - np.log(log_weights.size))
        if improper := bound.structure.improper:
            evidence = None
            notes += (f"There is no log evidence, since {listed(improper)} has no proper prior.",)
        if not all(check.passed for check in checks):
            # Weights that cannot be trusted would leave a handful of draws.
            log_weights = np.repeat(by_laplace, per_point)
            notes += ("The draws are Laplace's as they stand, without the weights' correction.",)
        return Approximation(
            positions[None],
            log_weights=smoothed_log_weights(log_weights.ravel())[None],
            num_draws=self.num_draws,
            checks=checks,
            notes=notes,
            info={"log_evidence": evidence},
        )

    def _finished(
        self, bound: BoundModel, draws: np.ndarray, notes: tuple[str, ...], key: np.ndarray
    ) -> Approximation:
        sampler = NUTS(num_draws=-(-self.num_draws // 4), num_warmup=_FINISHING_WARMUP)
        with starting_from(draws):
            answer = sampler.run(as_problem(bound), key)
        note = (
            "The weights were too uneven to correct Laplace's draws, so short NUTS chains started "
            "from those, and gave these (finish=False turns this off)."
        )
        info: dict[str, Any] = {**answer.info, "log_evidence": None}
        return replace(answer, notes=tuple(dict.fromkeys((*notes, note, *answer.notes))), info=info)


def _choose_field(
    bound: BoundModel, per_point: int
) -> tuple[LatentField, np.ndarray, np.ndarray, tuple[str, ...]]:
    """The effects, hyperparameters to start from, the effects' mode there, and notes."""
    layouts = list(field_layouts(bound))
    if not layouts:
        raise UnsupportedModelError(
            "nested_laplace found no effects with a Gaussian prior. Use laplace or nuts."
        )
    if (count := bound.size - layouts[0].size) > _MAX_HYPERPARAMETERS:
        raise UnsupportedModelError(
            f"Beside its Gaussian effects the model has {count} parameters, and nested_laplace "
            f"can integrate over {_MAX_HYPERPARAMETERS}. Use nuts."
        )
    for field, notes in _fields(bound, layouts, per_point):
        nested, size, names = field.bound, field.noise_shape[1], layouts[0].names
        kept = [np.arange(bound.layout[n].start, bound.layout[n].stop) for n in nested.layout]
        finite = reference_position(bound)[np.concatenate([np.zeros(0, int), *kept])]
        for start in (np.zeros(nested.size), finite):
            found = field.expand(start, np.zeros(size))
            if found is not None and field.agrees_with(bound, start, found.mode):
                note = f"Laplace's method was applied to {listed(names)}"
                note += f", given {listed(tuple(nested.layout))}." if nested.layout else "."
                return field, start, found.mode, (*notes, note)
    raise InferenceError(
        f"nested_laplace found no mode of {listed(layouts[0].names)} with a sparse or small "
        "Hessian. Use nuts."
    )


def _fields(
    bound: BoundModel, layouts: list[Sparsity], per_point: int
) -> Iterator[tuple[LatentField, tuple[str, ...]]]:
    """Each way to hold the effects' precision that may serve, cheapest first, with its notes."""
    *structured, whole = layouts
    is_quadratic = analysis_of(bound).degrees.degrees(whole.names).density == 2
    may_be_sparse = whole.size > _FEW_EFFECTS
    # Its audit compiles, and a field with a pattern does without it.
    compressed = cache(lambda: rewritten(bound, {"rows"}))
    if _FEW_EFFECTS / 2 < whole.size <= _MAX_COLOURED and field_priors(bound):
        nested = without_effects(compressed().bound, whole)
        # Draws cost little beside a factorisation, and their mean ratio is steadier.
        count = per_point if is_quadratic else max(per_point, min(16, _MAX_DRAWN // whole.size))
        if field := SparseField.by_colouring(nested, whole, count, is_quadratic):
            yield field, compressed().notes
    # States may look further back than one step, which only their pattern shows.
    for sparsity in (each for each in structured if not (each.banded and may_be_sparse)):
        yield _field_with(compressed(), sparsity, per_point, is_quadratic)
    if may_be_sparse and (pattern := Pattern.of(bound, whole)):
        nested, probes = without_effects(bound, whole), probes_of(bound, whole, pattern)
        for each in [probes, None] if probes else [None]:
            yield SparseField.with_pattern(nested, pattern, each, per_point, is_quadratic), ()
    rest = [each for each in structured if each.banded and may_be_sparse]
    for sparsity in rest + [whole] * (whole.size <= _MAX_DENSE):
        yield _field_with(compressed(), sparsity, per_point, is_quadratic)


def _field_with(
    compressed: Pipeline, sparsity: Sparsity, per_point: int, is_quadratic: bool
) -> tuple[LatentField, tuple[str, ...]]:
    nested = without_effects(compressed.bound, sparsity)
    return LatentField.of(nested, sparsity.size, per_point, is_quadratic), compressed.notes
