"""The checks that hold any method's draws against the model's density."""

from functools import partial

import numpy as np

from bayesuq._diagnostics.densities import log_densities, scores_at, scoring_program
from bayesuq._diagnostics.importance import importance_checks, wide_tail_checks
from bayesuq._diagnostics.missed_mass import missed_mass_check
from bayesuq._diagnostics.outlying_mass import outlying_mass_check
from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.base import Approximation
from bayesuq._methods.label_symmetry import switching_labels
from bayesuq._methods.optimising.objective import site_at
from bayesuq._methods.optimising.part_peaks import parts_program
from bayesuq._methods.optimising.peaks import find_peaks, points_affordable
from bayesuq._model.bound import BoundModel
from bayesuq._rewriting.neighbours import with_lists
from bayesuq._seeds import generator

_SEARCH_VALUES = 4_000_000
_OUTLYING_POINTS = 6000
_WORTH_RECOMPILING = 1e7


class Checked(Approximation):
    """An answer whose checks include both of these, so that `fit` need not pay for them again."""


def compile_checks(bound: BoundModel) -> None:
    """Start compiling what both checks will need."""
    scoring_program(bound)
    parts_program(bound)


def check_importance(
    bound: BoundModel, positions: np.ndarray, log_q: np.ndarray
) -> tuple[tuple[Check, ...], np.ndarray]:
    """Checks on independent draws (draws, size) with a density, and their log weights."""
    log_p, _, bounded = scores_at(bound, positions)
    # A small error in the log of a scale is a large one in the scale, so both are checked.
    checks = importance_checks(np.hstack([positions, bounded]), log_p, log_q)
    if all(check.passed for check in checks):
        checks += wide_tail_checks(positions, log_q, partial(log_densities, bound))
    return checks, log_p - log_q


def check_modes(
    bound: BoundModel, draws: np.ndarray, answer: Approximation, key: np.ndarray
) -> Check:
    """Neither chains nor importance weights can show a mode that no draw comes near."""
    if bound.structure.work > _WORTH_RECOMPILING:
        bound = with_lists(bound)
    temperature = float(answer.info.get("temperature", 1)) if answer.markov else 1.0
    draws = draws[:: -(-len(draws) // max(500, _SEARCH_VALUES // bound.size))].astype(float)
    random = generator(key)
    fold = None
    if symmetry := switching_labels(bound, draws):
        draws = symmetry.relabelled(draws)
        fold = partial(symmetry.relabelled_like, draws)
    peaks = find_peaks(bound, draws, random, answer.abandoned, fold)
    count = min(points_affordable(bound) // 4, 250)
    sampled = partial(log_densities, bound, temperature=temperature)
    name = partial(site_at, bound)
    check = missed_mass_check(draws, peaks, sampled, count, name, random)
    if not check.passed or symmetry:
        return check
    count = points_affordable(bound, 4 * _OUTLYING_POINTS) // 4
    return outlying_mass_check(draws, sampled, count, name, random) or check
