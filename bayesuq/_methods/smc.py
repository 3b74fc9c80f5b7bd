"""Adaptive tempered sequential Monte Carlo."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from bayesuq._analysis.proper_priors import improper_priors
from bayesuq._analysis.starts import earlier_draws, located
from bayesuq._diagnostics.densities import log_densities
from bayesuq._diagnostics.missed_mass import Peak, missed_mass_check
from bayesuq._errors import DataError
from bayesuq._methods.base import Approximation, Method
from bayesuq._methods.lifting import allowed_losses, run_rewritten
from bayesuq._methods.optimising.objective import site_at
from bayesuq._methods.optimising.peaks import find_peaks
from bayesuq._methods.particles import references
from bayesuq._methods.particles.agreement import agreement_checks
from bayesuq._methods.particles.coordinates import centred_on
from bayesuq._methods.particles.integral import UNKNOWN, bridged, pooled
from bayesuq._methods.particles.mixture import Mixture
from bayesuq._methods.particles.path import Path, path_program
from bayesuq._methods.particles.tempering import independent_runs
from bayesuq._methods.problem import Problem, bound_model
from bayesuq._methods.sampling.tails import tail_checks
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import Coordinates
from bayesuq._model.evaluation import in_model_coordinates
from bayesuq._seeds import generator, split_key

_FEWEST_PARTICLES = 100
# How many times `num_particles` each attempt has.
_GROWTH = (1, 1, 4)
_CARRIED = 250
_EVIDENCE = ("log_evidence", "log_evidence_se")
_SEARCHED_VALUES = 4_000_000
# Starting again is cheap, so it takes far less missed mass than a bad verdict does.
_MISSED_TO_RESTART = 0.1


@dataclass(frozen=True, kw_only=True)
class SMC(Method):
    """Adaptive tempered sequential Monte Carlo, which weighs modes and gives the evidence.

    Particles are carried from the prior, or from the fit given as `start=`, to the posterior, by
    reweighting, Hamiltonian moves and jumps between clusters. It earns `"ok"` when independent runs
    agree. If they do not, or they miss a mode, all start again from everything that was found.
    `posterior.info` holds `"log_evidence"` and `"log_evidence_se"`, or `None` for improper priors.

    Attributes:
        num_draws: Draws kept from each run.
        num_particles: Particles in each run; at least `num_draws` are used.
        num_runs: Independent runs. It takes four to earn `"ok"`.
        reparameterize: Whether hierarchies may be moved in other coordinates, as by `NUTS`.
        marginalize: Whether Gaussian effects may be integrated out and rows compressed, likewise.

    Examples:
        >>> def squared(y):
        ...     root = numpyro.sample("root", dist.Normal(0, 3))
        ...     numpyro.sample("obs", dist.Normal(root**2, 0.1), obs=y)
        >>> fitted = bq.fit(squared, {"y": [4.0]}, bq.SMC())
        >>> print(fitted.diagnostics.verdict, (fitted.draws["root"] > 0).mean().round(1))
        ok 0.5
    """

    name: ClassVar[str] = "smc"

    num_draws: int = 1000
    num_particles: int = 1000
    num_runs: int = 4
    reparameterize: bool = True
    marginalize: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_particles < _FEWEST_PARTICLES:
            raise DataError(
                f"SMC's num_particles must be at least {_FEWEST_PARTICLES}; "
                f"got {self.num_particles}."
            )
        for setting in "reparameterize", "marginalize":
            if not isinstance(value := getattr(self, setting), bool):
                raise DataError(f"SMC's {setting} must be True or False; got {value!r}.")

    @property
    def _takes_padding(self) -> bool:
        return True

    def run(self, problem: Problem, key: np.ndarray) -> Approximation:
        return sample(self, bound_model(problem), key, earlier_draws())


def sample(
    settings: SMC,
    bound: BoundModel,
    key: np.ndarray,
    start: np.ndarray | None = None,
    leads: np.ndarray | None = None,
) -> Approximation:
    """From the prior, or from the draws `start`. `leads` are places where a mode may be.

    Both are (count, size), in the model's own coordinates.
    """
    run_key, lift_key = split_key(key, 2)
    leads = np.empty((0, bound.size)) if leads is None else leads
    allowed = allowed_losses(
        reparameterize=settings.reparameterize, marginalize=settings.marginalize
    )
    attempts = partial(_attempts, settings, bound, run_key, start, leads)
    return replace(run_rewritten(bound, allowed, attempts, lift_key), abandoned=leads)


def _attempts(
    settings: SMC,
    bound: BoundModel,
    key: np.ndarray,
    start: np.ndarray | None,
    leads: np.ndarray,
    moved: BoundModel,
) -> tuple[Approximation, BoundModel]:
    """Sets of runs in `moved`, each from all that the last found, until one passes its checks."""
    (prior_key, lift_key), random = split_key(key, 2), generator(key)
    path_program(moved)
    notes: list[str] = []
    failed: list[str] = []
    for growth in _GROWTH if bound.treatment.interpret_parameters else (1,):
        count = max(settings.num_particles, settings.num_draws) * growth
        if failed:
            notes.append(
                f"The runs failed {', '.join(failed)}, so they started again from all that they "
                f"had found, with {count:,} particles each."
            )
        reference, draws = None, None
        if start is not None:
            moved, near = centred_on(moved, start, random)
            reference = references.around(moved, near, _peaks(moved, near, leads, random), random)
        else:
            draws = references.prior_draws(bound, moved, prior_key, settings.num_runs * count)
        if draws is None:
            reference = reference or references.broad(moved, random)
            draws = reference.draw(settings.num_runs * count, random)
        runs = independent_runs(Path(moved, reference), draws, settings.num_runs, random)
        num_kept = settings.num_runs * settings.num_draws
        checks = agreement_checks(runs, num_kept, partial(site_at, moved))
        found = np.vstack([run.positions for run in runs])
        failed = [check.name for check in checks if not check.passed]
        peaks = _peaks(moved, found, leads, random)
        failed += ["missed_mass"] * _misses_mass(moved, found, peaks, random)
        if peaks:
            tops = np.array([peak.position for peak in peaks])
            leads = np.vstack([_lifted(moved, tops, lift_key), leads])
        if not failed:
            break
        start = _lifted(moved, found, lift_key)
    positions = np.array([_thinned(run.positions, settings.num_draws, random) for run in runs])
    # A bridge from the last particles is free of the noise that every stage adds to the runs' own.
    integral = UNKNOWN if failed else bridged(moved, positions, random)
    integral = pooled(runs) if integral is UNKNOWN else integral
    info: dict[str, Any] = dict(zip(_EVIDENCE, map(float, integral[:2]), strict=True))
    info |= dict.fromkeys(_EVIDENCE if improper_priors(bound) else ())
    info["num_stages"] = max(run.num_stages for run in runs)
    checks += tail_checks(moved, 1, positions)
    return Approximation(positions, checks=checks, notes=(*notes,), info=info), moved


def _lifted(moved: BoundModel, positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    is_rewritten = type(moved.coordinates) is not Coordinates
    return in_model_coordinates(moved, positions, key)[0] if is_rewritten else positions


def _peaks(
    moved: BoundModel, draws: np.ndarray, leads: np.ndarray, random: np.random.Generator
) -> list[Peak]:
    if not (moved.treatment.interpret_parameters and references.has_spread(draws)):
        return []
    some = draws[:: -(-len(draws) // max(500, _SEARCHED_VALUES // moved.size))]
    return find_peaks(moved, some, random, located(moved, leads) if len(leads) else None)


def _misses_mass(
    moved: BoundModel, draws: np.ndarray, peaks: list[Peak], random: np.random.Generator
) -> bool:
    density, name = partial(log_densities, moved), partial(site_at, moved)
    check = missed_mass_check(draws, peaks, density, _CARRIED, name, random)
    return check.value > _MISSED_TO_RESTART * check.threshold


def _thinned(positions: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Evenly from each cluster, so that thinning adds no noise to the modes' shares."""
    if count < len(positions):
        order = np.argsort(Mixture.fitted(positions).log_terms(positions).argmax(axis=0))
        places = (np.arange(count) + random.random()) * len(positions) / count
        positions = positions[order[places.astype(int)]]
    return random.permutation(positions)
