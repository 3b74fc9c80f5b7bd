"""Refusing to predict where the model says more of new rows than their distributions do.

A prediction draws new latents from their priors, and the target from its site. That is right only
if no factor reshapes the target, and no other statement is evidence about those latents.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.row_traces import RowAnalysis
from bayesuq._analysis.rows import agree, trial_positions
from bayesuq._errors import UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._queries.query import ANY_KEY, Window
from bayesuq._seeds import split_key

_NUM_TRIALS = 16
_MASK_THEM = "fit with the new rows included and their targets NaN, and call predict() with no data"


def _latents_read(bound: BoundModel, name: str) -> frozenset[str]:
    structure = bound.structure
    in_value = names(structure.sites[name].value_from, "latent") - {name}
    return structure.ancestors(name).union(in_value, *map(structure.ancestors, in_value))


def _is_factor(bound: BoundModel, analysis: RowAnalysis, name: str) -> bool:
    """Observing a constant in each row, as in the "ones trick", is a factor by another name."""
    facts, flow = bound.structure.sites[name], analysis.sites[name]
    is_constant = facts.role == "observed" and not facts.value_from and bool(flow.origins)
    return facts.role == "factor" or is_constant


def refuse_row_factors(bound: BoundModel, analysis: RowAnalysis, *, fitted: bool = False) -> None:
    """A factor of the rows that shares a latent with the target may truncate or tilt it.

    For the `fitted` rows, what it says of their latents is in the fit. It is then refused only if
    it reads all the target's parameters, as the constant of a truncation does.
    """
    structure = bound.structure
    shared, parents = structure.ancestors(analysis.target), structure.sites[analysis.target].parents
    for name, flow in analysis.sites.items():
        is_of_rows = flow.origins or flow.axes
        if not (is_of_rows and _is_factor(bound, analysis, name)):
            continue
        read = _latents_read(bound, name)
        is_suspect = read & shared and (not fitted or parents <= read)
        if is_suspect and not bound.derived(_spares_scored_rows, analysis, name):
            raise UnsupportedModelError(
                f"Cannot predict: the factor {name!r} is computed from the rows and from latents "
                f"of {analysis.target!r}, and a prediction would ignore it. If it truncates the "
                "target, use dist.TruncatedNormal or dist.TruncatedDistribution in its place. If "
                "it scores other data, observe that with numpyro.sample. If it only shares the "
                "rows' number by chance, name the per-row arguments with rows= when fitting."
            )


def _scored_rows(bound: BoundModel, position: Any, data: Batch, *, target: str) -> Any:
    site = bound.sites(position, data)[target]
    return jnp.broadcast_to(site.mask, site.log_prob.shape).reshape(len(site.value), -1).all(axis=1)


def _factor(bound: BoundModel, position: Any, window: Window, *, name: str) -> Any:
    return window.sites(bound, position)[name].log_prob


def _spares_scored_rows(bound: BoundModel, analysis: RowAnalysis, name: str) -> bool:
    """Whether a factor is zero on every row that the target scores, as one for censoring is."""
    if not bound.structure.sites[analysis.target].masked or analysis.couplings:
        return False
    exact = bound.astype("float64")
    positions = trial_positions(exact)
    inputs = (positions[0], exact.data)
    scored = exact.compile(_scored_rows, *inputs, quick=True, target=analysis.target).numpy(*inputs)
    arguments = analysis.rows.take(bound.arguments, np.flatnonzero(scored))
    window = Window(analysis.target, arguments, redrawn=tuple(dict(analysis.latents)))
    program = exact.compile(_factor, positions[0], window, quick=True, name=name)
    return not any(program.numpy(position, window).any() for position in positions)


def refuse_evidence(
    bound: BoundModel,
    analysis: RowAnalysis,
    window: Window,
    drawn: Collection[str],
    supplied: Collection[str],
) -> None:
    """Refuse if other statements bear on the `drawn` latents, which are new in `window`."""
    structure, row_latents = bound.structure, dict(analysis.latents)
    relevant = structure.ancestors(analysis.target).intersection(drawn)
    suspects = []
    for name, flow in analysis.sites.items():
        shared = relevant & _latents_read(bound, name)
        if name == analysis.target or name in drawn or not shared:
            continue
        facts, latent = structure.sites[name], min(shared)
        if _is_factor(bound, analysis, name):
            if not (flow.origins or flow.axes):
                raise UnsupportedModelError(
                    f"Cannot predict: new values of {latent!r} would be drawn from their prior, "
                    f"which ignores the factor {name!r}. Make it part of that prior, or fit with "
                    "the new members included."
                )
        elif flow.axes and facts.role == "observed" and not names(facts.value_from, "latent"):
            # Another outcome of a new row says nothing unless it is given.
            if given := structure.observed_arguments([name]).intersection(supplied):
                whose = "each new row's" if latent in row_latents else "the new members of"
                raise UnsupportedModelError(
                    f"Cannot predict: {whose} {latent!r} would have to be inferred from "
                    f"{min(given)!r}. Leave {min(given)!r} out to predict without it, or "
                    f"{_MASK_THEM}."
                )
        else:
            suspects.append(name)
    unscored = tuple(sorted(relevant & structure.unsampleable))
    if (suspects or unscored) and not _is_exact(bound, window, tuple(suspects), unscored):
        said = f"site {suspects[0]!r} says of them" if suspects else "their prior is masked"
        raise UnsupportedModelError(
            f"Cannot predict: new values of {min(relevant)!r} would be drawn from their prior, "
            f"which ignores {'what' if suspects else 'that'} {said}. Instead, {_MASK_THEM}."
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
    exact = bound.astype("float64")
    keys = split_key(ANY_KEY, _NUM_TRIALS)
    for position in trial_positions(exact):
        inputs = (position, window, keys)
        weights = exact.compile(
            _log_weights, *inputs, quick=True, suspects=suspects, unscored=unscored
        ).numpy(*inputs)
        if not agree(exact, weights, np.full_like(weights, weights[0])):
            return False
    return True
