"""A second opinion on independent rows: a few of them must score alone as they do among all."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.findings import Finding
from bayesuq._analysis.rows import Rows
from bayesuq._analysis.trials import of_rows, trial, unchanged
from bayesuq._families.wrappers import scorable
from bayesuq._model.arguments import Arguments
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import fitted, this_step
from bayesuq._model.sites import Message, bijection_of, per_row, run_model
from bayesuq._model.unsampled import KEY_TAG

_NUM_SUBSETS = 6


def coupling_in_subsets(bound: BoundModel, rows: Rows, arguments: Arguments) -> Finding | None:
    """What a trial on the rows of `arguments`, all or some of the training rows, finds amiss."""
    size = len(arguments.values[rows.arguments.arrays[0]])
    arguments = rows.arguments.sized(arguments, {}, size)
    if KEY_TAG in bound.structure.unsampled:
        arguments = replace(arguments, static=replace(arguments.static, without_noise=True))
    rng, subset_size = np.random.default_rng(0), 5 if size != 5 else 4
    # Each subset of an untraced array needs a compilation of its own.
    is_traced = set(rows.arguments.arrays) <= set(arguments.arrays)
    whole = trial(bound, _row_terms, arguments, np.arange(size), latents=rows.latents)
    for number in range(_NUM_SUBSETS if is_traced else 3):
        # A single row, repeated, moves any minimum or maximum that a random subset may leave alone.
        indices = (
            rng.choice(size, subset_size, replace=size < subset_size)
            if number % 2 == 0
            else np.full(subset_size, rng.integers(size))
        )
        try:
            few = rows.arguments.take(arguments, indices)
            part = trial(bound, _row_terms, few, indices, latents=rows.latents)
        except Exception as error:
            problem = next(iter(str(error).splitlines()), "")
            return Finding("rows", f"the model fails on a few rows ({problem})", "tested")
        for name, terms in whole.items():
            if not unchanged(bound, of_rows(terms, indices), part[name]):
                claim = (
                    f"the model couples its rows: site {name!r} scores a row differently when "
                    "other rows are absent"
                )
                return Finding("rows", claim, "tested", "Compute such inputs outside the model")
    return None


def _row_terms(
    bound: BoundModel,
    position: Any,
    arguments: Arguments,
    indices: Any,
    *,
    latents: tuple[tuple[str, int], ...],
) -> dict[str, list[jax.Array]]:
    """The log densities and values, (rows, ...), of the training rows at `indices`."""
    axes = dict(latents)

    def latent(message: Message) -> Any:
        name = message["name"]
        value = this_step(fitted(bound.layout, message).read(position), message)
        value = jnp.take(value, indices, axes[name]) if name in axes else value
        return bijection_of(message)[0](value)

    sites = run_model(bound.source.function, arguments, latent)
    terms = {name: [jnp.moveaxis(sites[name].log_prob, axis, 0)] for name, axis in latents}
    for name in bound.structure.row_sites:
        site = sites[name]
        terms[name] = [
            per_row(site.log_prob, len(indices)),
            scorable(site.distribution, site.value),
        ]
    return terms
