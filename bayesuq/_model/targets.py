"""Which observed site is the target, and which sites make up the rows' term."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import numpy as np

from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._jaxpr.origins import names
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


@dataclass(frozen=True)
class CoupledRows:
    """Why a model's rows cannot be treated apart.

    Attributes:
        kind: What couples them: one density over all rows, a recursion, a latent whose prior ties
            its elements, a statistic of the rows, or something else.
        site: The site at fault, if it is known.
        reason: A clause for a message, with the remedy.
    """

    kind: Literal["joint", "scan", "tied_latent", "statistic", "unknown"]
    site: str | None
    reason: str


def _default_to_none(model: Model) -> list[str]:
    return [name for name, parameter in parameters(model).items() if parameter.default is None]


def _candidates(structure: Structure) -> list[str]:
    return [name for name, site in structure.sites.items() if site.holds_data]


def with_target(structure: Structure, source: Source, arguments: Arguments) -> Structure:
    """The structure with its target and rows, or a refusal if there is nothing to fit."""
    structure = with_table_origins(source.function, arguments, structure)
    _require_posterior(structure, source, arguments)
    target = _choose_target(structure, source.function, source.target)
    num_rows, row_sites = _row_sites(structure, target)
    _require_declared(source.rows or (), arguments.values, num_rows)
    return replace(structure, target=target, row_sites=row_sites, num_rows=num_rows)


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


def _choose_target(structure: Structure, model: Model, target: str | None) -> str | None:
    """The named site; else the only one that holds data, or whose argument defaults to None."""
    observed = [name for name, site in structure.sites.items() if site.role == "observed"]
    if target is not None:
        target += OBSERVED if target + OBSERVED in observed and target not in observed else ""
        if target not in observed:
            raise DataError(
                f"target= must name an observed site, and {target!r} is none. The model observes "
                f"{', '.join(map(repr, observed)) or 'nothing'}."
            )
        return target
    candidates = _candidates(structure)
    if len(candidates) > 1:
        optional = set(_default_to_none(model))
        sites = structure.sites
        candidates = [n for n in candidates if names(sites[n].value_from, "argument") & optional]
    return candidates[0] if len(candidates) == 1 else None


def _row_sites(structure: Structure, target: str | None) -> tuple[int | None, tuple[str, ...]]:
    """The number of rows, and the sites that score each of them."""
    candidates = {
        name: site.shape[0]
        for name, site in structure.sites.items()
        if site.holds_data and site.batch_shape[:1] == site.shape[:1]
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


def series_site(structure: Structure) -> str | None:
    """The one site that observes an argument inside `scan`, unless another holds data."""
    scanned = [
        name
        for name, site in structure.sites.items()
        if site.role == "observed" and site.scanned and names(site.value_from, "argument")
    ]
    return scanned[0] if len(scanned) == 1 and not _candidates(structure) else None


def why_no_rows(structure: Structure) -> CoupledRows:
    for name, site in structure.sites.items():
        if site.role == "observed" and site.scanned:
            return CoupledRows(
                "scan",
                name,
                f"site {name!r} is observed inside scan, which couples its rows. To treat them "
                "apart, pass lagged values as arguments and observe all rows in one statement",
            )
        if site.holds_data and site.batch_shape[:1] != site.shape[:1]:
            return CoupledRows(
                "joint",
                name,
                f"site {name!r} scores all of its {site.shape[0]} values jointly, as a marginal "
                "Gaussian process does. Use a likelihood with one term per row, on the first axis",
            )
    if len(_candidates(structure)) > 1:
        return CoupledRows(
            "unknown", None, "its observed sites have different lengths. Choose one with target="
        )
    factors = [site for site in structure.sites.values() if site.role == "factor"]
    if any(names(site.distribution_from, "argument") for site in factors):
        return CoupledRows(
            "unknown",
            None,
            "no site observes rows: the data are scored by a factor, or by one sum over discrete "
            "latents that rows share",
        )
    return CoupledRows(
        "unknown",
        None,
        "no site observes an array argument of the model. Give the model an argument for each "
        "column, in place of globals",
    )


def refuse_no_target(structure: Structure) -> NoReturn:
    candidates = _candidates(structure)
    if len(candidates) > 1:
        raise DataError(
            f"The model observes {' and '.join(map(repr, candidates))}. Choose the one to predict "
            f"when fitting, as in target={candidates[-1]!r}."
        )
    raise UnsupportedModelError(f"Cannot predict, since {why_no_rows(structure).reason}.")


def read_weights(weights: Any, structure: Structure) -> np.ndarray:
    """Row weights as floats, (rows,)."""
    num_rows = structure.num_rows
    if num_rows is None:
        raise UnsupportedModelError(
            f"weights= needs independent rows, but {why_no_rows(structure).reason}."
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
