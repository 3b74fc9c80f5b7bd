"""The paragraph that describes a fit in a paper."""

from importlib.metadata import version

import pandas

from bayesuq._checking.held_out import HeldOutScores
from bayesuq._checking.predictive_checks import THRESHOLD
from bayesuq._posterior.record import FitState
from bayesuq._report.findings import listed
from bayesuq._report.formatting import number
from bayesuq._report.model_statement import model_sentences

_METHODS = {
    "nuts": "the No-U-Turn sampler (Hoffman and Gelman, 2014)",
    "hmc": "Hamiltonian Monte Carlo (Neal, 2011)",
    "mclmc": "microcanonical Langevin Monte Carlo (Robnik et al., 2023)",
    "smc": "adaptive tempered sequential Monte Carlo (Del Moral et al., 2006)",
    "sgld": "stochastic gradient Langevin dynamics (Welling and Teh, 2011)",
    "sghmc": "stochastic gradient Hamiltonian Monte Carlo (Chen et al., 2014)",
    "cyclical_sghmc": "cyclical stochastic gradient MCMC (Zhang et al., 2020)",
    "mean_field": "mean-field Gaussian variational inference (Kucukelbir et al., 2017)",
    "full_rank": "full-rank Gaussian variational inference (Kucukelbir et al., 2017)",
    "svi": "stochastic variational inference (Hoffman et al., 2013)",
    "pathfinder": "Pathfinder (Zhang et al., 2022)",
    "laplace": "a Laplace approximation",
    "laplace_mixture": "a mixture of Laplace approximations",
    "nested_laplace": "a nested Laplace approximation (Rue et al., 2009)",
    "sample_then_optimize": "optimising randomly perturbed objectives",
    "deep_ensemble": "a deep ensemble (Lakshminarayanan et al., 2017)",
    "bootstrap": "the bootstrap",
    "map": "maximum a posteriori estimation",
    "mle": "maximum likelihood",
    "prior": "ancestral sampling of the prior",
}
_FIGURES = {
    "r_hat": ("the largest rank-normalised R-hat (Vehtari et al., 2021) was {:.3f}"),
    "ess_bulk": "the smallest bulk effective sample size was {:,.0f}",
    "ess_tail": "the smallest tail effective sample size was {:,.0f}",
    "divergences": "{:,.0f} transitions diverged",
    "pareto_k": "the Pareto k of the importance weights (Yao et al., 2018) was {:.2f}",
}
_VERDICTS = {
    "ok": "All diagnostics passed.",
    "unchecked": "No diagnostic can show that these draws follow the posterior.",
    "bad": "The fit failed its diagnostics, so its estimates are not reliable.",
}


def methods_paragraph(
    state: FitState,
    checks: pandas.DataFrame | None,
    sensitivity: pandas.DataFrame | None,
    scores: HeldOutScores | None,
) -> str:
    bound = state.unchanged_model() if state.bound else None
    sentences = [*(model_sentences(bound, state.draws.positions[0]) if bound else ()), _fit(state)]
    figures = [
        _FIGURES[check.name].format(check.value)
        for check in state.diagnostics.checks
        if check.name in _FIGURES
    ]
    sentences += [f"In the diagnostics, {listed(figures)}."] if figures else []
    sentences += [_VERDICTS[state.diagnostics.verdict]] * (state.method != "prior")
    if checks is not None:
        flagged = [name.replace("_", " ") for name in checks.index[checks["flagged"]]]
        sentences.append(
            f"Predictive checks (Gelman et al., 1996) of {len(checks)} statistics found "
            f"{f'misfit in {listed(flagged)}' if flagged else 'no misfit'}, at a tail probability "
            f"of {THRESHOLD}."
        )
    if sensitivity is not None:
        priors = list(dict.fromkeys(sensitivity["site"][sensitivity["flagged"]]))
        found = (
            f"sensitivity to the prior of {listed(priors)}" if priors else "no prior sensitivity"
        )
        sentences.append(f"Power-scaling (Kallioinen et al., 2023) showed {found}.")
    if scores is not None and scores.reliable.all():
        sentences.append(
            "Leave-one-out cross-validation (Vehtari et al., 2017) gave an expected log predictive "
            f"density of {scores.elpd:,.1f} (standard error {number(scores.se, 2)})."
        )
    return " ".join(sentences)


def _fit(state: FitState) -> str:
    draws, chains = len(state.draws.positions), state.draws.num_chains
    size = f"{draws:,} draw{'s' * (draws > 1)}"
    if state.draws.markov:
        size = f"{chains} chain{'s' * (chains > 1)} of {draws // chains:,} draws after warm-up"
    name = str(state.info.get("method", state.method))
    software = listed([f"{each} {version(each.lower())}" for each in ("NumPyro", "JAX")])
    return (
        f"We used {_METHODS.get(name, f'the method {name}')}, with {size} and seed {state.seed}, "
        f"in bayesuq {version('bayesuq')} with {software}."
    )
