"""Which observed site is the target, and which sites make up the rows' term."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._jaxpr.origins import Origin, names
from bayesuq._model.arguments import (
    Arguments,
    Model,
    as_numbers,
    is_numbers,
    nest,
    parameters,
    refuse_non_finite,
)
from bayesuq._model.missing import OBSERVED
from bayesuq._model.row_tables import with_table_origins
from bayesuq._model.source import Source
from bayesuq._model.structure import Structure
from bayesuq._model.unsampled import PARAM_TAG


def _default_to_none(model: Model) -> list[str]:
    return [name for name, parameter in parameters(model).items() if parameter.default is None]


def _candidates(structure: Structure) -> list[str]:
    """The sites that observe data; those inside `scan`, only if no other does."""
    found = [name for name, site in structure.sites.items() if site.holds_data]
    return [name for name in found if not structure.sites[name].scanned] or found


def with_target(structure: Structure, source: Source, arguments: Arguments) -> Structure:
    """The structure with its target and rows, or a refusal if there is nothing to fit."""
    structure = with_table_origins(source.function, arguments, structure)
    _require_posterior(structure, source, arguments)
    chosen = _choose_targets(structure, source, arguments)
    num_rows, row_sites = _row_sites(structure, *chosen) if len(chosen) < 2 else (None, ())
    _require_declared(source.rows or (), arguments.values, num_rows)
    columns = {
        name
        for name, value in arguments.values.items()
        if getattr(value, "shape", ())[:1] == (num_rows,)
    }
    plates = {plate for name in row_sites for plate in structure.sites[name].plates}
    # Only equal sizes suggest it, so nothing is weighted until the rows' analysis agrees.
    factors = tuple(
        name
        for name, site in structure.sites.items()
        if site.is_factor and site.reads and site.batch_shape[:1] == (num_rows,)
        if names(site.density_from, "argument") & columns
        or columns - arguments.arrays.keys()
        or plates & site.plates.keys()
    )
    return replace(
        structure, targets=chosen, row_sites=row_sites, row_factors=factors, num_rows=num_rows
    )


def _require_posterior(structure: Structure, source: Source, arguments: Arguments) -> None:
    """Refuse a model with nothing to infer, and data that lacks its target."""
    model, values, ignored = source.function, arguments.values, source.ignored
    if structure.size == 0 and not any(tag.startswith(PARAM_TAG) for tag in structure.unsampled):
        raise UnsupportedModelError(
            "The model has no latent site, so there is nothing to infer. Give its parameters "
            "priors with numpyro.sample."
        )
    observed = {n: site for n, site in structure.sites.items() if site.role == "observed"}
    absent = [name for name in _default_to_none(model) if name not in nest(values)]
    scores_data = any(
        site.role == "factor" and names(site.distribution_from, "argument")
        for site in structure.sites.values()
    )
    if absent and not (observed or scores_data):
        unused = (
            f" (it has {', '.join(ignored[:20])}, which the model does not take)" if ignored else ""
        )
        raise DataError(
            f"The model observes nothing, since the data lacks {' and '.join(map(repr, absent))}"
            f"{unused}. Add the target, or pass None for it to sample the prior."
        )
    is_prior = any(name in values and values[name] is None for name in _default_to_none(model))
    if not (observed or scores_data or is_prior) and (idle := _idle(structure, arguments.arrays)):
        raise DataError(
            f"The model observes nothing and never uses {idle[-1]!r}, so this would fit its prior. "
            f"Add obs={idle[-1]} to the likelihood's numpyro.sample, or drop that argument."
        )
    if observed and all(0 in site.shape for site in observed.values()):
        raise DataError(f"Site {next(iter(observed))!r} observes no rows. Pass at least one.")


def _idle(structure: Structure, traced: Iterable[str]) -> list[str]:
    """The traced arguments that no site is computed from."""
    used = structure.used | structure.observed_arguments(structure.sites)
    return [name for name in traced if name not in used]


def _choose_targets(structure: Structure, source: Source, arguments: Arguments) -> tuple[str, ...]:
    """The named site; else the only one that holds data, or whose argument defaults to None."""
    observed = [name for name, site in structure.sites.items() if site.role == "observed"]
    if (target := source.target) is not None:
        target += OBSERVED if target + OBSERVED in observed and target not in observed else ""
        if target not in observed:
            raise DataError(
                f"target= must name an observed site, and {target!r} is none. The model observes "
                f"{', '.join(map(repr, observed)) or 'nothing'}."
            )
        return (target,)
    candidates = _candidates(structure)
    if len(candidates) > 1:
        optional = set(_default_to_none(source.function))
        sites = structure.sites
        candidates = [n for n in candidates if names(sites[n].value_from, "argument") & optional]
    candidates = candidates or _candidates(structure)
    return (
        (*candidates,) if len(candidates) == 1 or _split(structure, candidates, arguments) else ()
    )


def _split(structure: Structure, sites: list[str], arguments: Arguments) -> bool:
    """Whether these sites seem to share out the rows of one column, as `y[is_treated]` does."""
    facts = [structure.sites[name] for name in sites]
    sources = {frozenset(o for o in each.value_from if o.kind != "argument") for each in facts}
    held = structure.observed_arguments(sites)
    lengths = {np.shape(arguments.values[name])[:1] for name in held}
    return (
        len(sources) == 1
        and lengths == {(sum(each.shape[0] for each in facts),)}
        and all(each.batch_shape == each.shape[:1] == each.shape for each in facts)
        and any(all(Origin("argument", name) in each.value_from for each in facts) for name in held)
    )


def _row_sites(
    structure: Structure, target: str | None = None
) -> tuple[int | None, tuple[str, ...]]:
    """The number of rows, and the sites that score each of them."""
    candidates = {
        name: site.shape[0]
        for name, site in structure.sites.items()
        if site.holds_data and site.batch_shape[:1] == site.shape[:1] and not site.scanned
    }
    lengths = {length for name, length in candidates.items() if target in (name, None)}
    if len(lengths) != 1:
        return None, ()
    return min(lengths), tuple(name for name, length in candidates.items() if length in lengths)


def _require_declared(
    declared: Iterable[str], values: Mapping[str, Any], num_rows: int | None
) -> None:
    for name in declared:
        if name not in values:
            raise DataError(f"rows= names {name!r}, but the arguments are {', '.join(values)}.")
        length = len(values[name]) if np.ndim(values[name]) else values[name]
        if num_rows is not None and length != num_rows:
            raise DataError(
                f"rows= names {name!r}, which has {length} entries for {num_rows} rows. "
                "Name only arguments with one entry per row."
            )


def why_no_rows(structure: Structure) -> tuple[str, str]:
    """Why no site scores rows one by one, and the remedy."""
    for name, site in structure.sites.items():
        if site.role == "observed" and site.scanned:
            return (
                f"site {name!r} is observed inside scan, which couples its rows",
                "To treat them apart, pass lagged values as arguments and observe all rows in one "
                "statement",
            )
        if site.holds_data and site.batch_shape[:1] != site.shape[:1]:
            return (
                f"site {name!r} scores all of its {site.shape[0]} values jointly, as a marginal "
                "Gaussian process does",
                "Use a likelihood with one term per row, on the first axis",
            )
    if len(structure.targets) > 1:
        return "its rows are split among several sites", "Observe them in one, with jnp.where"
    if len(_candidates(structure)) > 1:
        return "its observed sites have different lengths", "Choose one with target="
    single = [
        n for n, site in structure.sites.items() if site.role == "observed" and not site.shape
    ]
    if len(single) > 1 and structure.observed_arguments(single):
        return (
            f"each of {len(single)} sites observes one number, as in a Python loop",
            "Observe all rows in one statement, or in scan",
        )
    factors = [site for site in structure.sites.values() if site.role == "factor"]
    if any(names(site.distribution_from, "argument") for site in factors):
        return (
            "no site observes rows: the data are scored by a factor, or by one sum over discrete "
            "latents that rows share",
            "Observe the outcome with numpyro.sample",
        )
    return (
        "no site observes an array argument of the model",
        "Give the model an argument for each column, in place of globals",
    )


def refuse_no_target(structure: Structure) -> NoReturn:
    candidates = _candidates(structure)
    if len(candidates) > 1:
        raise DataError(
            f"The model observes {' and '.join(map(repr, candidates))}. Choose the one to predict, "
            f"as in target={candidates[-1]!r}."
        )
    raise UnsupportedModelError(f"Cannot predict, since {'. '.join(why_no_rows(structure))}.")


def read_weights(weights: Any, structure: Structure) -> np.ndarray:
    """Row weights as floats, (rows,)."""
    num_rows = structure.num_rows
    if num_rows is None:
        raise UnsupportedModelError(
            f"weights= needs independent rows, but {'. '.join(why_no_rows(structure))}."
        )
    array = as_numbers(weights)
    if not is_numbers(array) or array.shape != (num_rows,):
        raise DataError(
            f"weights must be {num_rows} numbers, one per row; got shape {np.shape(array)}."
        )
    refuse_non_finite({"weights": array})
    if array.min() < 0 or array.max() == 0:
        raise DataError(
            f"weights must not be negative, nor all zero; row {array.argmin()} has {array.min()}."
        )
    return array.astype(float)
