"""Which sites of a model have missing values, and what to say of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Arguments, Model, is_numbers, refuse_non_finite
from bayesuq._model.coordinates import Block, discover_layout, sites_at
from bayesuq._model.missing import LEFT_OUT_TAG, UNOBSERVED
from bayesuq._model.structure import Structure, analyse
from bayesuq._runtime.programs import compile_cached, tracing


def with_gaps(
    model: Model, arguments: Arguments, structure: Structure, dtype: np.dtype
) -> tuple[Arguments, Structure]:
    """The arguments with their `gaps`, and the structure that the model then has."""
    sites = structure.sites
    read = frozenset().union(*(site.density_from | site.value_from for site in sites.values()))
    tags = sorted(tag for tag in names(read, "tag") if tag.startswith(LEFT_OUT_TAG))
    gaps = [tag.removeprefix(LEFT_OUT_TAG) for tag in tags]
    gaps += [
        name
        for name in sites
        if name + UNOBSERVED not in gaps
        and _holds_nan(arguments, structure, name)
        and not (sites[name].masked and _masks_its_nan(model, arguments, structure, dtype, name))
    ]
    if not gaps:
        return arguments, structure
    arguments = replace(arguments, static=replace(arguments.static, gaps=tuple(gaps)))
    layout: dict[str, Block] = {}
    with tracing(dtype):
        jax.eval_shape(lambda a: layout.update(discover_layout(model, a)), arguments)
    return arguments, analyse(model, arguments, layout, dtype)


def _holds_nan(arguments: Arguments, structure: Structure, name: str) -> bool:
    """Whether a site observes NaN, and the model does not test for it."""
    site = structure.sites[name]
    if site.role != "observed" or names(site.value_from, "latent"):
        return False
    given = nan_arguments(arguments, structure, name)
    inputs = frozenset().union(
        *(names(each.distribution_from, "argument") for each in structure.sites.values())
    )
    # An input must be dealt with by the model, as by `nanmean`; any other test replaces the NaN.
    tested = structure.dataflow.nan_tested
    if site.scanned and site.masked and given.keys() <= tested:
        return False
    return bool(given) and all((each in inputs) == (each in tested) for each in given)


def _masks_its_nan(
    model: Model, arguments: Arguments, structure: Structure, dtype: np.dtype, name: str
) -> bool:
    """A mask may be there for something else, such as padding or censoring."""

    def is_covered(arguments: Arguments) -> Any:
        site = sites_at(model, structure.layout, jnp.zeros(structure.size), arguments)[name]
        has_nan = jnp.isnan(site.value).any(tuple(range(-site.distribution.event_dim, 0)))
        return ~jnp.any(site.mask & has_nan)

    key = structure.fingerprint, "masks its NaN", name
    return bool(compile_cached(key, is_covered, (arguments,), dtype, quick=True).numpy(arguments))


def nan_arguments(arguments: Arguments, structure: Structure, site: str) -> dict[str, np.ndarray]:
    """The arguments with NaN that a site's value is computed from, each as its rows with NaN."""
    values = {name: arguments.values[name] for name in sorted(structure.observed_arguments([site]))}
    return {
        name: _in_row(np.isnan(value))
        for name, value in values.items()
        if is_numbers(value) and value.ndim and np.isnan(value).any()
    }


def require_nan_as_given(
    structure: Structure, given: Mapping[str, Any], value: np.ndarray, scored: np.ndarray
) -> None:
    """New outcomes may be NaN, and so missing, in just the rows where their arguments are.

    On the way to a site, `y > 0` would lose a NaN, and the log of a negative would add one.

    Args:
        given: The arguments that hold the target, ending with the rows of `value`.
        value: (rows, ...) as the site sees them.
        scored: Like `value`, where the model does not mask it.
    """
    seen = np.where(scored, value, 0).astype(float)
    is_lost = _in_row(scored) & ~_in_row(np.isnan(value))
    for name, argument in given.items():
        if is_numbers(argument) and len(argument) >= len(value):
            missing = _in_row(np.isnan(argument[-len(value) :]))
            if name not in structure.dataflow.nan_tested:
                refuse_non_finite({name: np.where(missing & is_lost, np.nan, 0)})
            seen[missing] = np.nan_to_num(seen[missing], posinf=np.inf, neginf=-np.inf)
    refuse_non_finite({" and ".join(given): seen})


def _in_row(flags: np.ndarray) -> np.ndarray:
    return flags.reshape(len(flags), -1).any(axis=1)


def gap_notes(arguments: Arguments, structure: Structure) -> list[str]:
    """A sentence for each site with missing values."""
    notes = []
    for site in arguments.static.gaps:
        if site in structure.layout:
            merged = site.removesuffix(UNOBSERVED)
            notes.append(f"The missing values of {merged!r} were imputed; see draws[{merged!r}].")
            continue
        for name, rows in nan_arguments(arguments, structure, site).items():
            notes.append(
                f"{name!r} is NaN in {rows.sum()} of {len(rows)} rows. Those values were left out "
                "of the fit, as missing at random; predict() with no data predicts them."
            )
    return notes
