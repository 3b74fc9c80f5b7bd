"""The cheapest method that earns the verdict "ok"."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from bayesuq._analysis.analysis import analysis_of
from bayesuq._analysis.gaussian_field import field_of
from bayesuq._analysis.proper_priors import improper_priors
from bayesuq._analysis.starts import earlier_draws, initial_positions
from bayesuq._diagnostics.importance import CHECK_DRAWS, FEWEST_TO_CERTIFY
from bayesuq._diagnostics.mixing import mixing_checks
from bayesuq._diagnostics.verdict import Check, Diagnostics
from bayesuq._errors import InferenceError, UnsupportedModelError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.curvature.gaussians import Dense
from bayesuq._methods.density_checks import Checked, check_importance, check_modes
from bayesuq._methods.laplace import Laplace
from bayesuq._methods.laplace_mixture import LaplaceMixture
from bayesuq._methods.mclmc import MCLMC
from bayesuq._methods.nested_laplace import NestedLaplace
from bayesuq._methods.nuts import NUTS
from bayesuq._methods.optimising.modes import is_positive_definite
from bayesuq._methods.optimising.newton import Status, newton
from bayesuq._methods.optimising.objective import DifferencedObjective
from bayesuq._methods.problem import Problem, as_problem, bound_model
from bayesuq._methods.smc import SMC, sample
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.markov_fields import field_priors
from bayesuq._seeds import generator, split_key

# Up to this many parameters, differencing gradients is cheaper than compiling a Hessian.
_FEW_PARAMETERS = 30
# With this much work in an evaluation, NUTS takes far longer than any compilation.
_MUCH_WORK = 1e6
_MAX_PARAMETERS = 2000
_FEWEST_EFFECTS, _FEW_HYPERPARAMETERS = 20, 8
# On a smaller map NUTS costs about as much, and gives more effective draws.
_LARGE_MAP = 400
_NESTED_POINTS, _FEWER_POINTS = 1000, 400
_NEWTON_STEPS = 40
_ROWS_PER_PARAMETER = 30
_SHIFT_TO_CORRECT = 0.1
_LEAST_SHARE_TO_CORRECT = 0.1
_SMALL_NETWORK = 100
_SIGNS_OF_MODES = ("missed_mass", "mass_elsewhere", "r_hat")
# SMC takes some tens of times the gradients that NUTS does.
_SMC_WORK, _SMC_WORK_FOR_MODES, _MAX_SMC_PARAMETERS = 1e5, 1e6, 200


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """The cheapest method that earns the verdict `"ok"`, and otherwise a sampler.

    It tries `laplace`, with its means and sds corrected by importance weights, and then `nuts`
    (`mclmc` on a network). It turns to `smc` when either finds several modes, and on a small model
    whenever `nuts` fails. A model too costly for `smc` gets `laplace_mixture` instead, and
    large maps, or Gaussian effects under a normal likelihood, get `nested_laplace` first.
    `diagnostics.notes` says what ran and why, and `posterior.info["method"]` what gave the draws.

    Attributes:
        num_draws: Draws from each of a sampler's four chains. An approximation keeps twice as many.

    Examples:
        >>> fitted = bq.fit(model, train, bq.Auto(num_draws=2000))
        >>> fitted.info["method"], fitted.diagnostics.verdict
        ('laplace', 'ok')
    """

    name = "auto"

    num_draws: int = 1000

    def _compile_ahead(self, bound: BoundModel) -> None:
        if _suits_nested_laplace(bound):
            return
        if _why_not_laplace(bound) or (bound.num_rows or 0) < _ROWS_PER_PARAMETER * bound.size:
            self._sampler(bound)._compile_ahead(bound)  # noqa: SLF001 (a hook that is not public)

    def _sampler(self, bound: BoundModel) -> Method:
        if bound.treatment.train_stochastically and bound.size > _SMALL_NETWORK:
            return MCLMC()
        return NUTS(num_draws=self.num_draws)

    @property
    def _takes_padding(self) -> bool:
        return True

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        bound, (quick_key, sampler_key, check_key, smc_key) = (
            bound_model(problem),
            split_key(key, 4),
        )
        notes: list[str] = []
        visited, has_modes = [np.empty((0, bound.size))], False

        def earns_ok(name: str, answer: Approximation, checks: tuple[Check, ...] = ()) -> bool:
            nonlocal has_modes
            checks = (*answer.checks, *checks)
            if Diagnostics(checks).verdict == "ok":
                notes.append(f"The draws are from {name}, the cheapest method that earned ok.")
                return True
            failed = [check for check in checks if not check.passed]
            listing = ", ".join(f"{check.name} {check.value:.3g}" for check in failed)
            notes.append(f"{name} did not earn ok ({listing or 'nothing vouched for it'}).")
            has_modes |= any(check.name in _SIGNS_OF_MODES for check in failed)
            visited.append(answer.positions[:, -1:].reshape(-1, bound.size))
            visited.extend([] if answer.abandoned is None else [*answer.abandoned[:, None]])
            return False

        def by_smc() -> Approximation | None:
            try:
                settings = SMC(num_draws=self.num_draws)
                answer = sample(settings, bound, smc_key, earlier_draws(), np.vstack(visited))
            except (InferenceError, UnsupportedModelError) as error:
                notes.append(f"smc found no posterior. {error}")
                return None
            answer = _with_mode_check(bound, answer, (), check_key)
            return _labelled(answer, "smc", notes) if earns_ok("smc", answer) else None

        if reason := _why_not_laplace(bound):
            notes.append(f"laplace was not tried: {reason}.")
        for name, answer in () if reason else _attempts(bound, quick_key, 2 * self.num_draws):
            if earns_ok(name, answer):
                return _labelled(answer, name, notes)
        with suppress(InferenceError):
            if _suits_nested_laplace(bound):
                # Most of a map's work is spared by its lists of neighbours.
                is_dear = bound.structure.work > _MUCH_WORK and not field_priors(bound)
                count = _FEWER_POINTS if is_dear else _NESTED_POINTS
                nested = NestedLaplace(num_draws=2 * self.num_draws, num_points=count, finish=False)
                if earns_ok(nested.name, answer := nested.run(problem, quick_key)):
                    return _labelled(answer, nested.name, notes)
        has_tried_smc = has_modes and _affords_smc(bound, _SMC_WORK_FOR_MODES)
        if has_tried_smc and (particles := by_smc()):
            return particles
        sampler = self._sampler(bound)
        answer = sampler.run(problem, sampler_key)
        left = np.empty((0, bound.size)) if answer.abandoned is None else answer.abandoned
        answer = replace(answer, abandoned=np.vstack([*visited, *left]))
        if not has_tried_smc and _affords_smc(bound, _SMC_WORK_FOR_MODES):
            mixing = mixing_checks({"position": answer.positions}, on_predictions=False)
            answer = _with_mode_check(bound, answer, mixing, check_key)
            if earns_ok(sampler.name, answer, mixing):
                return _labelled(answer, sampler.name, notes)
            # Without proper priors, the chains may have failed for want of a posterior.
            may_help = has_modes or (_affords_smc(bound, _SMC_WORK) and not improper_priors(bound))
            if may_help and (particles := by_smc()):
                return particles
        return _labelled(answer, sampler.name, [*notes, f"The draws are from {sampler.name}."])


def _affords_smc(bound: BoundModel, work: float) -> bool:
    is_small = bound.size <= _MAX_SMC_PARAMETERS and bound.structure.work <= work
    return is_small and bound.treatment.interpret_parameters


def _with_mode_check(
    bound: BoundModel, answer: Approximation, others: tuple[Check, ...], key: np.ndarray
) -> Approximation:
    """With the search for modes that `fit` would make, if its checks and `others` pass."""
    if Diagnostics((*answer.checks, *others)).verdict != "ok":
        return answer
    check = check_modes(bound, np.vstack([*answer.positions]), answer, key)
    return Checked(**{**vars(answer), "checks": (*answer.checks, check)})


def _labelled(answer: Approximation, name: str, notes: list[str]) -> Approximation:
    info = {**answer.info, "method": name}
    return replace(answer, notes=(*notes, *answer.notes), info=info)


def _why_not_laplace(bound: BoundModel) -> str:
    structure = bound.structure
    if not bound.treatment.interpret_parameters:
        return "a network's weights are far from Gaussian"
    if any(structure.sites[name].parents - {name} for name in bound.layout):
        return "where parameters set each other's priors, the mode is seldom typical"
    if bound.size > (_MAX_PARAMETERS if structure.work > _MUCH_WORK else _FEW_PARAMETERS):
        return f"with {bound.size:,} parameters it seldom earns ok, and would save little"
    return ""


def _suits_nested_laplace(bound: BoundModel) -> bool:
    """Whether many effects, given a few other sites, are exactly Gaussian or are a large map."""
    if bound.size < _FEWEST_EFFECTS or not bound.treatment.interpret_parameters:
        return False
    field = field_of(bound)
    size = sum(math.prod(bound.layout[name].shape) for name in field)
    is_nested = size >= _FEWEST_EFFECTS and bound.size - size <= _FEW_HYPERPARAMETERS
    is_large_map = size >= _LARGE_MAP and any(name in field for name, _ in field_priors(bound))
    return is_nested and (is_large_map or analysis_of(bound).degrees.degrees(field).density == 2)


def _attempts(
    bound: BoundModel, key: np.ndarray, num_draws: int
) -> Iterator[tuple[str, Approximation]]:
    """Ever dearer approximations, each with all its checks, for as long as the next may help."""
    first_key, second_key, check_key = split_key(key, 3)
    answer: Approximation
    try:
        answer = _checked(bound, _laplace(bound, first_key, num_draws), check_key)
    except InferenceError:
        no_mode = Check.at_least("converged", 0, 1, "")
        answer = Approximation(np.empty((1, 0, bound.size)), checks=(no_mode,))
    yield "laplace", answer
    has_modes = any(c.name in _SIGNS_OF_MODES and not c.passed for c in answer.checks)
    if has_modes and not _affords_smc(bound, _SMC_WORK_FOR_MODES):
        with suppress(InferenceError):
            mixture = LaplaceMixture(num_draws=num_draws).run(as_problem(bound), second_key)
            yield "laplace_mixture", _checked(bound, mixture, check_key)


def _laplace(bound: BoundModel, key: np.ndarray, num_draws: int) -> Approximation:
    """On a small model, from programs that NUTS needs too, so that failing costs little."""
    if bound.size > _FEW_PARAMETERS or bound.dtype != np.float64:
        return Laplace(num_draws=num_draws).run(as_problem(bound), key)
    objective, only, (start_key, draw_key) = (
        DifferencedObjective(bound),
        np.zeros(1, int),
        split_key(key, 2),
    )
    optimum = newton(objective, initial_positions(bound, start_key, 1), only, _NEWTON_STEPS)
    precision = objective.hessians(optimum.positions, only)[0]
    if optimum.status[0] != Status.CONVERGED or not is_positive_definite(precision):
        raise InferenceError("No mode was found.")
    count = max(num_draws, FEWEST_TO_CERTIFY if bound.structure.work > _MUCH_WORK else CHECK_DRAWS)
    white = generator(draw_key).standard_normal((count, bound.size))
    positions = optimum.positions + Dense(precision).unwhiten(white)
    return Approximation(
        positions[None], log_q=-np.sum(white**2, axis=1)[None] / 2, num_draws=num_draws
    )


def _checked(bound: BoundModel, answer: Approximation, key: np.ndarray) -> Checked:
    """The answer with the checks that `fit` would add, and corrected if its means are off."""
    assert answer.log_q is not None
    draws, log_q, notes = answer.positions[0], answer.log_q[0], answer.notes
    checks, log_weights = check_importance(bound, draws, log_q)
    found = {check.name: check.value for check in checks}
    shift = found.get("importance_mean_shift", 0)
    if shift > _SHIFT_TO_CORRECT and found["importance_ess_share"] > _LEAST_SHARE_TO_CORRECT:
        # Moment matching (Paananen et al. 2021) mends the usual fault of a mode, which is too low
        # in the scale of the noise. The draws' density changes only by a constant.
        weights = softmax(log_weights)
        mean = weights @ draws
        stretch = np.sqrt(weights @ (draws - mean) ** 2) / draws.std(axis=0)
        draws = mean + stretch * (draws - draws.mean(axis=0))
        checks = check_importance(bound, draws, log_q)[0]
        notes += (f"Importance weights corrected the means, by up to {shift:.2f} sd, and the sds.",)
    checks = (*answer.checks, *checks)
    if Diagnostics(checks).verdict == "ok":
        checks += (check_modes(bound, draws, answer, key),)
    return Checked(**{**vars(answer), "positions": draws[None], "checks": checks, "notes": notes})
