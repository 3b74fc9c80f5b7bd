"""Outcomes that a model holds itself, in a global or by `handlers.condition`, as an argument."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpyro.primitives import Messenger

from bayesuq._errors import BayesuqError
from bayesuq._jaxpr.origins import names
from bayesuq._model.arguments import Model, parameters
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.sites import Message
from bayesuq._model.source import Batch
from bayesuq._queries.looped_outcomes import with_loop_stacked


class _Observe(Messenger):
    def __init__(self, site: str, value: Any) -> None:
        super().__init__()
        self.site, self.value = site, value

    def process_message(self, message: Message) -> None:
        if message["type"] == "sample" and message["name"] == self.site:
            message.update(value=self.value, is_observed=True)


@dataclass(frozen=True, eq=False)
class _Observing:
    """The model with one more argument, which `site` observes."""

    __wrapped__: Model
    site: str
    argument: str

    @property
    def __signature__(self) -> inspect.Signature:
        added = inspect.Parameter(self.argument, inspect.Parameter.KEYWORD_ONLY)
        listed = [*parameters(self.__wrapped__).values(), added]
        return inspect.Signature(sorted(listed, key=lambda each: each.kind))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        with _Observe(self.site, keywords.pop(self.argument)):
            return self.__wrapped__(*args, **keywords)


def with_outcome_argument(bound: BoundModel) -> BoundModel:
    """The model itself, unless it observes no argument. Then one is added, named like the site.

    A loop's outcomes come as one site.
    """
    bound = bound.derived(with_loop_stacked)
    sites = bound.structure.sites
    if bound.structure.observed_arguments(n for n, s in sites.items() if s.role == "observed"):
        return bound
    held = [
        name
        for name, site in sites.items()
        if site.role == "observed" and site.shape and not site.scanned
        if not names(site.value_from, "latent") and bound.source.target in (name, None)
    ]
    return bound.derived(_with_argument, held[0]) if len(held) == 1 else bound


def _value(bound: BoundModel, position: Any, data: Batch, *, site: str) -> Any:
    return bound.sites(position, data)[site].value


def _with_argument(bound: BoundModel, site: str) -> BoundModel:
    source, inputs = bound.source, (np.zeros(bound.size, bound.dtype), bound.data)
    value = bound.compile(_value, *inputs, quick=True, site=site).numpy(*inputs)
    # One number throughout is the "ones trick", which stands for a factor.
    if bound.structure.sites[site].is_factor and (value == value.flat[0]).all():
        return bound
    is_free = site.isidentifier() and site not in parameters(source.function)
    argument = site if is_free else "observed_outcome"
    function = _Observing(source.function, site, argument)
    with suppress(BayesuqError, ValueError):
        wider = bind(replace(source, function=function, values={**source.values, argument: value}))
        return wider if wider.layout == bound.layout else bound
    return bound
