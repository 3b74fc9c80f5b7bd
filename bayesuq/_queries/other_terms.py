"""Refusing to predict where the model says more of new rows than their distributions do.

A prediction draws new latents from their priors, and the target from its site. That is right only
if no factor reshapes the target, and no other statement is evidence about those latents.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.findings import Finding
from bayesuq._analysis.minibatches import factors_of_rows
from bayesuq._analysis.trials import trial, unchanged
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._queries.checks import ancestors, cannot_predict, log_probs, training_window
from bayesuq._queries.window import ANY_KEY, Window
from bayesuq._seeds import split_key

_NUM_TRIALS = 16
_MASK_THEM = "fit with the new rows included and their targets NaN, and call predict() with no data"


def refuse_row_factors(
    bound: BoundModel, *, fitted: bool = False, heeded: Collection[str] = ()
) -> None:
    """A factor of the rows that shares a latent with the target may truncate or tilt it.

    For the `fitted` rows, what it says of their latents is in the fit. It is then refused only if
    it reads all the target's parameters, as the constant of a truncation does. The prediction
    itself takes account of those that are `heeded`.
    """
    structure, target = bound.structure, rows_of(bound).target
    for name in factors_of_rows(bound):
        is_suspect = not fitted or structure.sites[target].parents <= structure.latents_read(name)
        if is_suspect and name not in heeded and not bound.derived(spares_scored_rows, name):
            claim = (
                f"the factor {name!r} is computed from the rows and from latents of {target!r}, "
                "and a prediction would ignore it"
            )
            remedy = (
                "If it truncates the target, use dist.TruncatedNormal or "
                "dist.TruncatedDistribution in its place. If it scores other data, observe that "
                "with numpyro.sample. If it only shares the rows' number by chance, name the "
                "per-row arguments with rows= when fitting"
            )
            raise Finding("predict", claim, remedy=remedy).refusal("Cannot predict:")


def _scored_rows(bound: BoundModel, position: Any, window: Window) -> Any:
    site = window.pick(window.sites(bound, position))
    return site.outcome[1].reshape(len(site.value), -1).all(axis=1)


def spares_scored_rows(bound: BoundModel, name: str) -> bool:
    """Whether a factor is zero on every row that the target scores, as one for censoring is."""
    rows = rows_of(bound)
    if not bound.structure.sites[rows.target].masked or rows.is_rearranged:
        return False
    window = (
        training_window(bound)
        if rows.kind == "independent"
        else Window(rows.targets, bound.arguments)
    )
    scored = trial(bound, _scored_rows, window)[:, 0]
    terms = trial(bound, log_probs, window, names=(name,))[name]
    if terms.shape[:-1] == scored.shape:
        return not terms[scored].any()
    if rows.kind != "independent":
        return False
    arguments = rows.arguments.take(bound.arguments, np.flatnonzero(scored))
    return not trial(bound, log_probs, replace(window, arguments=arguments), names=(name,))[
        name
    ].any()


def refuse_terms_on(
    bound: BoundModel, window: Window, drawn: Collection[str], supplied: Collection[str]
) -> None:
    """Refuse if other statements bear on the `drawn` latents, which are new in `window`."""
    structure, rows = bound.structure, rows_of(bound)
    relevant, suspects = ancestors(bound).intersection(drawn), []
    found = window.latents.row_class
    for name, flow in rows.sites.items():
        shared = relevant & structure.latents_read(name)
        if found and name in found.terms and shared == {found.site}:
            continue
        if name in rows.targets or name in drawn or not shared:
            continue
        facts, latent = structure.sites[name], min(shared)
        if facts.role == "factor" or (facts.is_factor and flow.origins):
            if not (flow.origins or flow.axes) or (found and name in found.terms):
                raise cannot_predict(
                    f"new values of {latent!r} would be drawn from their prior, which ignores the "
                    f"factor {name!r}",
                    "Make it part of that prior, or fit with the new members included",
                )
        elif flow.axes and facts.role == "observed" and not names(facts.value_from, "latent"):
            # Another outcome of a new row says nothing unless it is given.
            if given := structure.observed_arguments([name]).intersection(supplied):
                whose = "each new row's" if latent in dict(rows.latents) else "the new members of"
                raise cannot_predict(
                    f"{whose} {latent!r} would have to be inferred from {min(given)!r}",
                    f"Leave {min(given)!r} out to predict without it, or {_MASK_THEM}",
                )
        else:
            suspects.append(name)
    unscored = tuple(sorted(relevant & structure.unsampleable - {found and found.site}))
    if (suspects or unscored) and not _is_exact(bound, window, tuple(suspects), unscored):
        said = (
            f"what site {suspects[0]!r} says of them" if suspects else "that their prior is masked"
        )
        raise cannot_predict(
            f"new values of {min(relevant)!r} would come from their prior, which ignores {said}",
            f"Instead, {_MASK_THEM}",
        )


def _log_weights(
    bound: BoundModel,
    position: Any,
    window: Window,
    keys: Any,
    *,
    suspects: tuple[str, ...],
    unscored: tuple[str, ...],
) -> Any:
    def log_weight(key: Any) -> Any:
        sites = window.sites(bound, position, key, key)
        proposal = sum(sites[n].distribution.log_prob(sites[n].value).sum() for n in unscored)
        return sum(sites[name].log_prob.sum() for name in suspects) - proposal

    return jax.lax.map(log_weight, keys)


def _is_exact(
    bound: BoundModel, window: Window, suspects: tuple[str, ...], unscored: tuple[str, ...]
) -> bool:
    """Whether the draws all have one importance weight, on these very rows.

    So they do if the suspects read none of them, or if they give an imputed value just the density
    that its own masked prior was drawn from.
    """
    keys = split_key(ANY_KEY, _NUM_TRIALS)
    weights = trial(bound, _log_weights, window, keys, suspects=suspects, unscored=unscored)
    return unchanged(bound, weights, np.broadcast_to(weights[0], weights.shape))
