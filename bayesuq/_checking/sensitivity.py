"""Prior sensitivity by power-scaling (Kallioinen et al., 2023)."""

import math
import warnings
from itertools import product
from typing import Any

import numpy as np
import pandas
from arviz_stats.base import array_stats
from scipy.special import softmax

from bayesuq._checking.loo import require_posterior_draws
from bayesuq._checking.refits import is_cheap, refit
from bayesuq._errors import InferenceWarning, UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch
from bayesuq._posterior.draws import constrained_draws
from bayesuq._posterior.estimates import elements
from bayesuq._posterior.record import FitState
from bayesuq._rewriting.discrete import continuous_part, summed_out

THRESHOLD = 0.05
_POWERS = (0.99, 1.01)
_PURPOSE, _REMEDY = "measure prior sensitivity", "Fit with nuts"


def sensitivity(state: FitState, may_refit: bool = True) -> pandas.DataFrame:
    bound = state.require_model()
    if not bound.treatment.interpret_parameters:
        raise UnsupportedModelError(
            "A network's weights mean nothing one by one, nor does their sensitivity. Fit it under "
            "two priors, and compare their predictions with bq.compare_models."
        )
    require_posterior_draws(state, _PURPOSE, _REMEDY)
    if state.diagnostics.verdict != "ok" and not state.draws.markov:
        if not (may_refit and is_cheap(bound)):
            raise UnsupportedModelError(
                f"Cannot {_PURPOSE}, since the draws of {state.method} are not shown to follow the "
                f"posterior. {_REMEDY}."
            )
        state = refit(state, bound)
    if (verdict := state.diagnostics.verdict) != "ok":
        message = f"These sensitivities rest on draws of {state.method} whose verdict is {verdict}."
        warnings.warn(f"{message} {' '.join(state.diagnostics.reasons)}", InferenceWarning, 3)
    # Given its drawn class, a row would seem to say nothing of the classes' shares.
    positions, bound = continuous_part(bound, state.draws.positions), summed_out(bound)
    terms = at_positions(bound, _site_terms, positions)
    data = [name for name in terms if _is_likelihood(bound, name)]
    effects = pooled_effects(bound, positions[0], data)
    priors = [name for name in terms if name not in (*data, *effects)]
    prior, likelihood = (sum(terms[name].astype(float) for name in each) for each in (priors, data))
    rows = {}
    for parameter, draws in elements(state, list(bound.layout)):
        to_prior, to_data = _sensitivity(draws, prior), _sensitivity(draws, likelihood)
        site = finding = ""
        if to_prior >= THRESHOLD:
            site = max(priors, key=lambda name: _sensitivity(draws, terms[name]))
            finding = (
                f"The prior of {site!r} and the data pull {parameter!r} different ways. Check "
                "that prior's location and scale."
                if to_data >= THRESHOLD
                else f"The data say little about {parameter!r}, so the prior of {site!r} decides "
                "it. Make sure that you believe that prior."
            )
        rows[parameter] = (to_prior, to_data, bool(finding), site, finding)
    columns = ["prior", "likelihood", "flagged", "site", "finding"]
    table = pandas.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("parameter")
    table.attrs.update(method=state.method, priors=priors)
    return table


def _site_terms(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    sites = bound.sites(position, data)
    return {name: s.log_prob.sum() for name, s in sites.items() if s.role != "deterministic"}


def _is_likelihood(bound: BoundModel, name: str) -> bool:
    site = bound.structure.sites[name]
    if site.role == "factor":
        return bool(names(site.distribution_from, "argument"))
    return site.role == "observed"


def _sensitivity(draws: np.ndarray, log_density: Any) -> float:
    if np.ptp(log_density) == 0 or np.ptp(draws) == 0:
        return 0.0
    lower, upper = (softmax((power - 1) * log_density) for power in _POWERS)
    return float(array_stats.power_scale_sense(draws[None], lower[None], upper[None], *_POWERS))


def pooled_effects(bound: BoundModel, position: np.ndarray, data: list[str]) -> set[str]:
    """The sites whose prior is part of the model's structure, with a scale that is learnt.

    Raising such a prior to a power always moves the posterior, so only the priors above it are
    scaled, as Kallioinen et al. advise.
    """
    sites = bound.structure.sites
    sizes = {name: math.prod(block.shape) for name, block in bound.layout.items()}
    in_likelihood = frozenset().union(*(sites[name].parents for name in data))
    vectors = [name for name, size in sizes.items() if size > 1]
    found = {name for name in vectors if sites[name].parents - in_likelihood}
    # An effect is non-centred if halving it is undone by doubling a scale, variance or precision.
    values = constrained_draws(bound, position[None])[0]
    real = [
        n for n, block in bound.layout.items() if np.array_equal(values[n][0], block.read(position))
    ]
    effects = [name for name in vectors if name in real and name not in found]
    pairs = [(z, s) for z, s in product(effects, sizes) if s != z and sizes[s] <= sizes[z]]
    trials, points = [], [position]
    for (effect, scale), power in product(pairs, (0, 1, 2, -2)):
        halved = position.copy()
        bound.layout[effect].read(halved)[...] /= 2
        undone = halved.copy()
        block = bound.layout[scale].read(undone)
        block[...] = block + power * np.log(2) if power else 2 * block
        trials.append((effect, scale))
        points += [halved, undone]
    if not (trials and data):
        return found
    terms = at_positions(bound, _site_terms, np.array(points))
    total = np.sum([terms[name] for name in data], axis=0)
    alone, together = np.abs(total[1:] - total[0]).reshape(-1, 2).T
    scaled = [pair for pair, same in zip(trials, together < 1e-3 * alone, strict=True) if same]
    found |= {effect for effect, scale in scaled if sizes[scale] < sizes[effect]}
    # So are the local scales of a horseshoe, which a global one multiplies.
    return found | {
        scale for effect, scale in scaled if effect in found and sizes[scale] == sizes[effect]
    }
