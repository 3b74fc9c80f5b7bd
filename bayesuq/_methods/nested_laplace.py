"""Laplace's method for a model's Gaussian effects, inside an integral over its hyperparameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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
    effective_size,
    pareto_check,
    resample,
    smoothed_log_weights,
)
from bayesuq._diagnostics.verdict import Check
from bayesuq._errors import DataError, InferenceError, UnsupportedModelError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.nuts import NUTS
from bayesuq._methods.optimising.hyperparameters import peak
from bayesuq._methods.particles.proposals import Bent, StudentT, Trial
from bayesuq._methods.problem import Problem, as_problem, bound_model
from bayesuq._model.bound import BoundModel
from bayesuq._progress import bar
from bayesuq._rewriting.integrated import without_effects
from bayesuq._rewriting.latent_field import Expansion, LatentField, field_layouts
from bayesuq._rewriting.markov_fields import field_priors
from bayesuq._rewriting.pipeline import rewritten
from bayesuq._rewriting.sparse_field import SparseField
from bayesuq._runtime.threads import thread_map
from bayesuq._seeds import generator, split_key

_MAX_HYPERPARAMETERS = 30
_FEW_EFFECTS, _MAX_DENSE, _MAX_COLOURED = 100, 1000, 20_000
# The numbers drawn at one point, all of which are held until the end.
_MAX_DRAWN = 16_000
_MIN_POINTS = 100
_MIN_EFFECTIVE_POINTS = 200
_HOPELESS_SHARE = 0.05
_ADAPTATION_ROUNDS = 2
# Of the density, to which each round's mixture is fitted.
_EXPLORING_POWERS, _LAST_POWER = (0.4, 0.5, 0.6), 0.85
# A proposal whose points are worth this share of their number needs no adapting; or no mixture.
_GOOD_SHARE, _FAIR_SHARE = 0.65, 0.5
_FEWEST_TO_FINISH, _FINISHING_WARMUP = 1000, 300
# A Newton step that errs by so few nats crossed little change of curvature; weights mend the rest.
_NEAR_ENOUGH = 0.05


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
        found, log_q = self._integrate(field, StudentT(centre, covariance), mode, key, may_finish)
        by_laplace = np.array([e.log_marginal for e in found]) - log_q
        log_weights = np.array([e.log_ratios for e in found]) - log_q[:, None]
        log_weights[np.isnan(log_weights)] = -np.inf
        checks = _checks(log_weights, np.isinf(by_laplace))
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

    def _integrate(
        self,
        field: LatentField,
        first: StudentT,
        mode: np.ndarray,
        key: np.ndarray,
        may_stop: bool,
    ) -> tuple[list[Expansion], np.ndarray]:
        """Points from one proposal, and their log density under it; few if weights are hopeless."""
        pilot, rounds = self.num_points // 5, _ADAPTATION_ROUNDS * bool(len(first.centre))
        proposal, trials = first, []
        with bar("integrating", self.num_points + rounds * pilot) as progress:
            for done, own_key in enumerate(split_key(key, rounds + 1)):
                points = proposal.draw(self.num_points, own_key)
                first_key, last_key = split_key(own_key, 2)
                found = _expand_all(field, points[:pilot], mode, first_key, progress)
                trials.append(trial := _trial(proposal, points[:pilot], found))
                if done == rounds or trial.share > _GOOD_SHARE:
                    break
                proposal = proposal.adapted(trial.points, trial.log_weights)
            progress((rounds - done) * pilot)
            log_q = proposal.log_density(points)
            if rounds and trial.share < _FAIR_SHARE and _is_close(found):
                progress(self.num_points - pilot)
                return self._integrate_bent(field, trials, mode, last_key)
            if may_stop and trial.share * self.num_points < _MIN_EFFECTIVE_POINTS:
                return found, log_q[:pilot]
            return found + _expand_all(field, points[pilot:], mode, last_key, progress), log_q

    def _integrate_bent(
        self,
        field: LatentField,
        trials: list[Trial],
        mode: np.ndarray,
        key: np.ndarray,
    ) -> tuple[list[Expansion], np.ndarray]:
        """Likewise, where no one ellipse suits the hyperparameters."""
        few, many = self.num_points // 3, 2 * self.num_points
        # A heavy point shows a tail that the mixture missed, and the next one will cover.
        rounds = [(few, power) for power in _EXPLORING_POWERS] + [(many, _LAST_POWER)] * 2
        for (count, power), own_key in zip(rounds, split_key(key, len(rounds)), strict=True):
            fit_key, draw_key, noise_key = split_key(own_key, 3)
            proposal = Bent.fitted(trials, power, fit_key)
            points = proposal.draw(count, draw_key)
            with bar("integrating on", count) as progress:
                found = _expand_all(field, points, mode, noise_key, progress)
            trials = [*trials, _trial(proposal, points, found)]
            if count == many and trials[-1].share > _FAIR_SHARE / 2:
                break
        return found, proposal.log_density(points)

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
        return replace(answer, notes=(*notes, note, *answer.notes), info=info)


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
    if _FEW_EFFECTS / 2 < whole.size <= _MAX_COLOURED and field_priors(bound):
        compressed = rewritten(bound, {"rows"})
        nested = without_effects(compressed.bound, whole)
        # Draws cost little beside a factorisation, and their mean ratio is steadier.
        count = per_point if is_quadratic else max(per_point, min(16, _MAX_DRAWN // whole.size))
        if field := SparseField.by_colouring(nested, whole, count, is_quadratic):
            yield field, compressed.notes
    # States may look further back than one step, which only their pattern shows.
    for sparsity in (each for each in structured if not (each.banded and may_be_sparse)):
        yield _field_with(bound, sparsity, per_point, is_quadratic)
    if may_be_sparse and (pattern := Pattern.of(bound, whole)):
        nested, probes = without_effects(bound, whole), probes_of(bound, whole, pattern)
        for each in [probes, None] if probes else [None]:
            yield SparseField.with_pattern(nested, pattern, each, per_point, is_quadratic), ()
    rest = [each for each in structured if each.banded and may_be_sparse]
    for sparsity in rest + [whole] * (whole.size <= _MAX_DENSE):
        yield _field_with(bound, sparsity, per_point, is_quadratic)


def _field_with(
    bound: BoundModel, sparsity: Sparsity, per_point: int, is_quadratic: bool
) -> tuple[LatentField, tuple[str, ...]]:
    compressed = rewritten(bound, {"rows"})
    nested = without_effects(compressed.bound, sparsity)
    return LatentField.of(nested, sparsity.size, per_point, is_quadratic), compressed.notes


def _trial(proposal: StudentT | Bent, points: np.ndarray, found: list[Expansion]) -> Trial:
    """Laplace's own marginal is biased where effects are many, so the draws correct it."""
    ratios = np.array([each.log_ratios for each in found])
    log_p = special.logsumexp(np.where(np.isnan(ratios), -np.inf, ratios), axis=1)
    if not np.isfinite(log_p).any():
        raise InferenceError("nested_laplace found no mode of the effects. Use nuts.")
    return Trial(proposal, points, log_p)


def _is_close(found: list[Expansion]) -> bool:
    """Whether the effects' Gaussians are good enough for a better proposal to be of any use."""
    variances = [np.var(e.log_ratios, ddof=1) for e in found if np.isfinite(e.log_ratios).all()]
    return bool(variances) and np.median(variances) < 1 + np.log(len(found[0].log_ratios))


def _expand_all(
    field: LatentField,
    points: np.ndarray,
    start: np.ndarray,
    key: np.ndarray,
    progress: Callable[[int], object],
) -> list[Expansion]:
    """A point at which the effects have no mode gets no weight."""
    per_point, size = field.noise_shape
    nowhere = np.zeros((per_point, size + points.shape[1])), np.full(per_point, -np.inf)

    def expand(point_and_key: Any) -> Expansion:
        noise = generator(point_and_key[1]).standard_normal(field.noise_shape)
        found = field.expand(point_and_key[0], start, noise, _NEAR_ENOUGH)
        progress(1)
        return found or Expansion(start, -np.inf, -np.inf, *nowhere)

    return thread_map(expand, zip(points, split_key(key, len(points)), strict=True))


def _checks(log_weights: np.ndarray, failed: np.ndarray) -> tuple[Check, ...]:
    # Draws at one point share its hyperparameters, so it is the points that count.
    effective = effective_size(special.logsumexp(log_weights, axis=1))
    remedy = "Raise num_points, or use nuts."
    if effective < _HOPELESS_SHARE * len(log_weights):
        remedy = "Effects whose prior is not Gaussian do this, or too few rows for each. Use nuts."
    return (
        pareto_check(log_weights.ravel()),
        Check.at_least(
            "importance_ess",
            effective,
            _MIN_EFFECTIVE_POINTS,
            f"The {len(log_weights):,} weighted points are worth {effective:.0f} (at least "
            f"{_MIN_EFFECTIVE_POINTS} are needed). {remedy}",
        ),
        Check.at_most(
            "points_without_mode",
            failed.mean(),
            0.02,
            f"The effects had no mode at {failed.mean():.0%} of the hyperparameters' points, so "
            "part of the posterior may be missed. Use nuts.",
        ),
    )
