"""Outcomes that a Python loop observes one by one, as `y_0`, `y_1` and so on, as one site."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpyro
from numpyro.primitives import Messenger

from bayesuq._analysis.analysis import rows_of
from bayesuq._analysis.trials import trial, unchanged
from bayesuq._errors import BayesuqError
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.sites import Message
from bayesuq._model.source import Batch


def _stem(name: str) -> str:
    """A site's name without its counter."""
    return re.sub(r"[\W_]*\d+\W*", "", name) or "step"


class _Collect(Messenger):
    """Keeps the loop's statements from the handlers outside it."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self.site = site
        self.messages: list[Message] = []

    def process_message(self, message: Message) -> None:
        is_observed = message["type"] == "sample" and message["is_observed"]
        if is_observed and _stem(message["name"]) == self.site:
            message["stop"] = True
            self.messages.append(message)


@dataclass(frozen=True, eq=False)
class _Stacking:
    """The model with one statement, `site`, in place of the loop's."""

    __wrapped__: Model
    site: str

    def __call__(self, *args: Any, **keywords: Any) -> None:
        with (loop := _Collect(self.site)):
            self.__wrapped__(*args, **keywords)
        each = [message["fn"] for message in loop.messages]
        if len({type(distribution) for distribution in each}) != 1:
            raise TypeError("the loop's rows have different families")
        parameters = {
            name: jnp.stack([getattr(distribution, name) for distribution in each])
            for name in each[0].arg_constraints
        }
        values = jnp.stack([message["value"] for message in loop.messages])
        numpyro.sample(self.site, type(each[0])(**parameters), obs=values)


def with_loop_stacked(bound: BoundModel) -> BoundModel:
    """The model itself, unless its data are single numbers that one site can be shown to hold."""
    structure = bound.structure
    looped = [n for n in structure.sites if structure.sites[n].role == "observed"]
    looped = [n for n in looped if structure.observed_arguments([n])]
    stems = {_stem(name) for name in looped}
    if len(looped) < 2 or len(stems) > 1 or any(structure.sites[n].shape for n in looped):
        return bound
    if bound.source.target is not None:
        return bound
    with suppress(BayesuqError):
        whole = bind(replace(bound.source, function=_Stacking(bound.source.function, min(stems))))
        if whole.layout == bound.layout and _grows(whole) and _has_same_density(bound, whole):
            return whole
    return bound


def _grows(whole: BoundModel) -> bool:
    """Whether the loop runs over the rows, and not a fixed number of times."""
    rows = rows_of(whole)
    return rows.kind != "unknown" and rows.sites[rows.target].axes == (0,)


def _log_density(bound: BoundModel, position: Any, data: Batch) -> Any:
    return bound.log_density(position, data)


def _has_same_density(bound: BoundModel, whole: BoundModel) -> bool:
    """A scale, or a setting that is no parameter of the family, would have been lost."""
    both = (trial(each, _log_density, each.astype("float64").data) for each in (bound, whole))
    return unchanged(bound, *both)
