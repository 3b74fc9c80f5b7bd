"""What a table's names say about a model's target and parameters."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bayesuq._analysis.analysis import rows_of
from bayesuq._commands.terminal import say
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._jaxpr.origins import names
from bayesuq._methods.problem import bind_checked
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import read_source
from bayesuq._posterior.dimensions import dimensions_of
from bayesuq._posterior.record import FitState
from bayesuq._queries.new_data import query_of
from bayesuq._queries.outcomes import observed
from bayesuq._report.presentation import labelled_elements
from bayesuq._tabular.glm import GLM
from bayesuq._tabular.preparing import READY_MODELS, Prepared


@dataclass(frozen=True)
class Target:
    """The target column as a model observes it.

    Attributes:
        site: The observed site, where the model may have several.
        name: The column's, marked if the model transforms it.
        class_names: The label of each code.
        refusal: Why the model cannot predict it, if it cannot.
    """

    site: str | None
    name: str
    class_names: list[str]
    refusal: str = ""


def inspect_target(prepared: Prepared) -> Target:
    """Find the site of a user's model that observes the target column, and in which units."""
    column, argument = prepared.encoder.target, prepared.encoder.target_argument
    if prepared.recipe["name"] in READY_MODELS:
        return Target(None, column.name, column.labels)
    training = prepared.parts["training"]
    bound, site = _bind_to_target(prepared)
    try:
        query_of(bound, training, "new")
        seen = observed(bound, training)
    except (DataError, UnsupportedModelError) as error:
        return Target(site, column.name, column.labels, str(error))
    given = training[argument]
    if seen.shape == given.shape and np.ma.allclose(seen, given):
        return Target(site, column.name, column.labels)
    say(
        f"Note: Site {bound.target!r} observes something computed from {column.name!r}, or "
        "another column. Scores and predictions are in that site's units.",
        "yellow",
    )
    return Target(site, f"{column.name}_as_observed", [])


def is_series(prepared: Prepared) -> bool:
    """Whether the model reads its rows in order, so that none may be left out at random."""
    if prepared.recipe["name"] in READY_MODELS:
        return False
    with suppress(DataError, UnsupportedModelError):
        return rows_of(_bind_to_target(prepared)[0]).kind == "series"
    return False


def _bind_to_target(prepared: Prepared) -> tuple[BoundModel, str | None]:
    source = read_source(prepared.model, prepared.parts["training"])
    bound, argument = bind_checked(source), prepared.encoder.target_argument
    sites = [
        name
        for name, site in bound.structure.sites.items()
        if site.role == "observed" and argument in names(site.value_from, "argument")
    ]
    site = sites[0] if len(sites) == 1 else None
    if site is not None and site != bound.structure.target:
        bound = bind_checked(replace(source, target=site))
    return bound, site


def with_group_labels(prepared: Prepared, state: FitState) -> FitState:
    """A fit whose plates carry the labels of the columns that index them, where it saw codes."""
    labels = {name: each.labels for name, each in prepared.encoder.named.items() if each.labels}
    if not labels:
        return state
    bound = bind_checked(replace(state.require_model().source, categories=labels))
    return replace(state, dimensions=dimensions_of(bound, state.draws.positions[0]))


def parameter_names(prepared: Prepared, labelled: FitState) -> Mapping[str, Sequence[str]]:
    """A name per element, for the ready GLM's sites, or for those of `with_group_labels`."""
    encoder = prepared.encoder
    if not isinstance(prepared.model, GLM):
        shapes = {site: labelled.values[site].shape[1:] for site in labelled.latent_sites}
        return labelled_elements(labelled.dimensions, shapes)
    if prepared.model.likelihood != "categorical":
        return {"coefficients": encoder.headings}
    classes = encoder.target.labels
    return {
        "intercept": [f"intercept ({label})" for label in classes],
        "coefficients": [f"{name} ({label})" for name in encoder.headings for label in classes],
    }
