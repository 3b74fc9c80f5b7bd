"""The marginal likelihood of a fitted model.

Exact draws are bridged to a mixture that is fitted to them. An approximation's draws would bias a
bridge, so they only shape the mixture, for importance sampling. Where either is imprecise, SMC
carries the mixture to the posterior. Effects are integrated out or centred, as for samplers.
"""

import warnings
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from bayesuq._analysis.proper_priors import improper_priors
from bayesuq._errors import InferenceWarning, UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._methods.particles.coordinates import centred_on
from bayesuq._methods.particles.integral import Integral, annealed, bridged, weighted
from bayesuq._model.bound import BoundModel
from bayesuq._posterior.record import FitState
from bayesuq._rewriting.discrete import continuous_part, summed_out
from bayesuq._rewriting.pipeline import Pipeline, with_rewrites
from bayesuq._rewriting.rewrite import Loss
from bayesuq._seeds import derive_key, generator

_FEWEST_DRAWS, _MAX_DRAWS = 100, 8000
# A reliable estimate is within a tenth of a nat, nineteen times in twenty.
_MAX_SE, _WANTED_SE = 0.05, 0.03
_PARTICLES = (1000, 4000)
# The other samplers have a bias from their step size.
_EXACT_METHODS = ("nuts", "hmc", "smc")
_NUM_AUDITED = 16


@dataclass(frozen=True)
class Evidence:
    """The probability of the data under a model, from `Posterior.evidence`.

    The difference between two models' `log_evidence`, on the same data, is the log Bayes factor.

    Attributes:
        log_evidence: The log of the integral of prior times likelihood, factors included.
        se: Its Monte Carlo standard error, in nats.
        reliable: Whether the fit is `"ok"`, the estimate's checks pass, and `se` is at most 0.05.
        method: `"bridge"`, `"importance"` or `"smc"`.
        notes: Why it is not reliable, and what to bear in mind.

    Examples:
        >>> def coin(heads):
        ...     chance = numpyro.sample("chance", dist.Beta(1, 1))
        ...     numpyro.sample("obs", dist.Binomial(9, chance), obs=heads)
        >>> found = bq.fit(coin, {"heads": 6}).evidence()
        >>> print(np.exp(found.log_evidence).round(2), found.reliable)
        0.1 True
    """

    log_evidence: float
    se: float
    reliable: bool
    method: str
    notes: tuple[str, ...] = ()


def evidence(state: FitState) -> Evidence:
    bound = state.require_model()
    _require_evidence(state, bound)
    draws, inner = continuous_part(bound, state.draws.positions), summed_out(bound)
    key = derive_key(state.seed, "evidence")

    def audited(pipeline: Pipeline) -> Integral | None:
        moved, positions, best = _estimate(state, draws, generator(key), pipeline.bound)
        pipeline = replace(pipeline, bound=moved)
        is_exact = not pipeline.applied or pipeline.keeps_density(
            positions, *pipeline.lift(positions, key)
        )
        return best if is_exact else None

    found = with_rewrites(inner, get_args(Loss), audited)
    doubts: tuple[str, ...] = ()
    if found.failed:
        doubts += (f"The estimate failed {', '.join(found.failed)}. Fit with nuts and more draws.",)
    if (verdict := state.diagnostics.verdict) != "ok":
        doubts += (f"The fit is {verdict}, so it may miss mass. Fit with smc or nuts.",)
    if not found.se <= _MAX_SE:
        doubts += (
            f"The standard error is {found.se:.2f} nats (at most {_MAX_SE} is allowed). Fit with "
            "nuts and more draws.",
        )
    if doubts:
        warnings.warn(f"Do not trust this evidence. {' '.join(doubts)}", InferenceWarning, 3)
    notes = (*doubts, *_factor_notes(bound))
    return Evidence(float(found.value), float(found.se), not doubts, found.method, notes)


def _require_evidence(state: FitState, bound: BoundModel) -> None:
    if improper := improper_priors(bound):
        raise UnsupportedModelError(
            f"The model has no evidence, since the prior of {' and '.join(map(repr, improper))} is "
            "improper, masked or scaled, which leaves it defined only up to a constant. Give each "
            "a proper prior, or compare models by loo()."
        )
    is_sample = state.draws.anchors is None and state.info.get("temperature", 1) == 1
    if state.method == "prior" or not is_sample:
        raise UnsupportedModelError(
            f"Cannot estimate the evidence, since these draws of {state.method} do not stand for "
            "the posterior of the parameters. Fit with smc, or with nuts at a temperature of 1."
        )
    if (count := len(np.unique(state.draws.positions.sum(axis=1)))) < _FEWEST_DRAWS:
        raise UnsupportedModelError(
            f"Cannot estimate the evidence from {count} distinct draws; at least {_FEWEST_DRAWS} "
            "are needed. Fit with smc or nuts."
        )


def _factor_notes(bound: BoundModel) -> list[str]:
    return [
        f"The factor {name!r} reads no data, and counts as likelihood. If it is part of the prior, "
        "the evidence is off by that prior's normalising constant."
        for name, site in bound.structure.sites.items()
        if site.family == "Unit" and not names(site.density_from, "argument")
    ]


def _estimate(
    state: FitState, draws: np.ndarray, random: np.random.Generator, moved: BoundModel
) -> tuple[BoundModel, np.ndarray, Integral]:
    """In `moved`; with the model as it was centred, and some positions at which to audit it."""
    chains = draws.reshape(state.draws.num_chains, -1, draws.shape[1])
    chains = chains[:, :: -(-len(draws) // _MAX_DRAWS)]
    moved, positions = centred_on(moved, np.vstack([*chains]), random)
    is_ok = state.diagnostics.verdict == "ok"
    if is_ok and state.info.get("method", state.method) in _EXACT_METHODS:
        best = bridged(moved, positions.reshape(len(chains), -1, moved.size), random)
    else:
        best = weighted(moved, positions, random)
    # No precision makes up for a fit that may miss mass, so it gets one try.
    for count in _PARTICLES if is_ok else _PARTICLES[:1]:
        if best.se > _WANTED_SE or best.failed:
            best = _better(best, annealed(moved, positions, count, random))
    return moved, random.permutation(positions)[:_NUM_AUDITED], best


def _better(first: Integral, second: Integral) -> Integral:
    """The more precise of two estimates, in doubt if the other contradicts it."""
    best = min(second, first, key=lambda each: (np.isinf(each.se), bool(each.failed), each.se))
    if abs(first.value - second.value) > max(4 * np.hypot(first.se, second.se), 2 * _MAX_SE):
        return best._replace(failed=(*best.failed, "estimates_agree"))
    return best
