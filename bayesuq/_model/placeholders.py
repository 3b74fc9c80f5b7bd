"""A stand-in for a target that was not given, so that a prior predicts as any posterior does."""

from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from bayesuq._errors import BayesuqError
from bayesuq._model.arguments import Model, buffers_of, nest, parameters
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.sites import Message
from bayesuq._model.source import Batch, Source


class _CountsObserved(Messenger):
    """Observes every discrete site that has no value, so that a model of counts can be traced."""

    def __init__(self, filled: set[str]) -> None:
        super().__init__()
        self.filled = filled

    def process_message(self, message: Message) -> None:
        if message["type"] == "sample" and message["value"] is None and message["fn"].is_discrete:
            self.filled.add(message["name"])
            value = jnp.zeros(message["fn"].shape(message["kwargs"]["sample_shape"]), int)
            message.update(value=value, is_observed=True)


def _observing_counts(model: Model, filled: set[str]) -> Model:
    @wraps(model)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        with _CountsObserved(filled):
            return model(*arguments, **keywords)

    return wrapped


def with_placeholders(source: Source, *, always: bool) -> Source:
    """The source with a stand-in for each target that is `None` or absent.

    Unless `always`, a model that observes something without them is left as it is.
    """
    given, inner = nest(source.values), source.function
    while isinstance(inner, Messenger):  # A handler hides the signature of the model inside it.
        inner = inner.fn
    defaults = {name: parameter.default for name, parameter in parameters(inner).items()}
    empty = [name for name, value in (defaults | given).items() if value is None]
    # A ready model takes its buffers from the target, so it has no prior without one.
    if not empty or buffers_of.dispatch(type(source.function)) is not buffers_of.dispatch(object):
        return source
    filled: set[str] = set()
    values = {**source.values, **dict.fromkeys(empty)}
    lenient = _observing_counts(source.function, filled)
    unset = replace(source, function=lenient, values=values, target=None, rows=None, weights=None)
    bound = bind(unset)
    sites = bound.structure.sites
    if not always and any(s.role == "observed" and n not in filled for n, s in sites.items()):
        return source
    parents = frozenset().union(*(s.parents - {name} for name, s in sites.items()))
    leaves = tuple(name for name in sites if name in (filled | set(bound.layout)) - parents)
    inputs = (np.zeros(bound.size, bound.dtype), bound.data)
    stand_ins = bound.compile(_stand_ins, *inputs, quick=True, sites=leaves).numpy(*inputs)
    found = {}
    for argument in empty:
        for name in reversed(leaves):
            # An argument that is no target may well fail with such a value.
            with suppress(BayesuqError):
                trial = {**bound.source.values, argument: stand_ins[name]}
                structure = bind(replace(bound.source, values=trial)).structure
                if name in structure.sites and argument in structure.observed_arguments([name]):
                    found[argument] = stand_ins[name]
                    break
    kept = {**source.values, **found} if found else values
    return replace(source, values=kept, placeholders=tuple(found))


def _stand_ins(
    bound: BoundModel, position: Any, data: Batch, *, sites: tuple[str, ...]
) -> dict[str, Any]:
    """A value in each site's support, with an axis of rows: ones, which have a log, if possible."""
    found = {}
    for name, site in bound.sites(position, data).items():
        if name in sites:
            support, ones = site.distribution.support, jnp.ones_like(site.value)
            value = support.feasible_like(ones).astype(ones.dtype)
            value = jnp.where(jnp.all(support(ones)), ones, value)
            found[name] = value if value.ndim > site.distribution.event_dim else value[None]
    return found
