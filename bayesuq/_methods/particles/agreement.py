"""Whether independent runs of SMC agree."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import ndtri

from bayesuq._diagnostics.verdict import Check
from bayesuq._methods.particles.tempering import Run

# The error of a mean of 400 independent draws, which is what chains must be worth.
_MAX_ERROR = 0.05
_MAX_SD_ERROR = 0.15
_MAX_EVIDENCE_SD = 1.0
_MAX_MEMORY = 0.5
_FEWEST_RUNS, _FEWEST_DRAWS = 4, 400
_REMEDY = "Raise num_particles, or use nuts."


def agreement_checks(
    runs: Sequence[Run], num_draws: int, site_at: Callable[[int], str]
) -> tuple[Check, ...]:
    """`num_draws` are kept from all runs together. `site_at` names the site of a coordinate."""
    memory = max(run.memory for run in runs)
    reason = (
        f"The last moves left the particles correlated with their starts by {memory:.2f} (at most "
        f"{_MAX_MEMORY} is allowed), so they may not have spread over the posterior. Use nuts."
    )
    moved = Check.at_most("particle_memory", memory, _MAX_MEMORY, reason)
    if len(runs) < 2:
        return (moved,)
    positions = np.array([run.positions for run in runs])
    errors, sd_errors = _errors(positions), _sd_errors(positions)
    spread = np.std([run.log_evidence for run in runs], ddof=1)
    return (
        moved,
        Check.at_most(
            "runs_agree",
            errors.max(),
            _MAX_ERROR,
            f"The runs disagree on {site_at(int(errors.argmax()))!r}: their standard error is "
            f"{errors.max():.3f} sd (at most {_MAX_ERROR} is allowed). {_REMEDY}",
            certifies=len(runs) >= _FEWEST_RUNS and num_draws >= _FEWEST_DRAWS,
        ),
        Check.at_most(
            "sds_agree",
            sd_errors.max(),
            _MAX_SD_ERROR,
            f"The runs disagree on the sd of {site_at(int(sd_errors.argmax()))!r}: its standard "
            f"error is {sd_errors.max():.0%} (at most {_MAX_SD_ERROR:.0%} is allowed). {_REMEDY}",
        ),
        Check.at_most(
            "evidences_agree",
            spread,
            _MAX_EVIDENCE_SD,
            f"The runs' log evidences have an sd of {spread:.2f} (at most {_MAX_EVIDENCE_SD} is "
            f"allowed), so some missed mass that others found. {_REMEDY}",
        ),
    )


def _errors(positions: np.ndarray) -> np.ndarray:
    """From (runs, count, size), the standard errors (size,) of the ranks' level or spread."""
    flat = positions.reshape(-1, positions.shape[2])
    scores = ndtri((flat.argsort(axis=0).argsort(axis=0) + 0.5) / len(flat))
    both = np.array([scores, np.abs(scores) / np.sqrt(1 - 2 / np.pi)])
    means = both.reshape(2, *positions.shape).mean(axis=2)
    return means.std(axis=1, ddof=1).max(axis=0) / np.sqrt(len(positions))


def _sd_errors(positions: np.ndarray) -> np.ndarray:
    """Relative, (size,). Ranks hide a light mode that lies far out, which can decide an sd."""
    # A Cauchy tail has no sd to agree on, so the last few points are pulled in.
    clipped = positions.clip(*np.quantile(positions, [0.002, 0.998], axis=(0, 1)))
    variances = np.mean((clipped - clipped.mean(axis=(0, 1))) ** 2, axis=1)
    return variances.std(axis=0, ddof=1) / variances.mean(axis=0) / (2 * np.sqrt(len(positions)))
