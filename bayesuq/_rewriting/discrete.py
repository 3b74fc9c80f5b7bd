"""A model with discrete latents as a plain NumPyro model without them, and their draws."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from bayesuq._conditioning.elimination import Elimination
from bayesuq._conditioning.enumerated import cannot_sum, plan_elimination
from bayesuq._families.wrappers import core
from bayesuq._model.arguments import Arguments, Model, Static
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.coordinates import this_step
from bayesuq._model.evaluation import at_positions
from bayesuq._model.missing import OBSERVED, UNOBSERVED
from bayesuq._model.sites import Message, Site, run_model
from bayesuq._model.source import Batch
from bayesuq._seeds import split_key


@dataclass(frozen=True, eq=False)
class _SummedOut:
    """The model without its discrete sites. All terms that read them become one.

    Attributes:
        rows: The observed site under whose name that term has an entry per row, if it does.
        gaps: The sites with missing values that the sum must deal with.
    """

    __wrapped__: Model
    elimination: Elimination
    rows: str | None
    gaps: tuple[str, ...]

    def __call__(self, *args: Any, **keywords: Any) -> None:
        run, elimination = partial(self.__wrapped__, *args, **keywords), self.elimination
        discrete = [site.name for site in elimination.joint + elimination.local]
        left_out = {name + UNOBSERVED for name in elimination.units}

        def is_hidden(message: Message) -> bool:
            if message["type"] != "sample":
                return message["type"] == "deterministic"
            name = message["name"]
            is_summed = name.removesuffix(OBSERVED) in elimination.units and message["is_observed"]
            return is_summed or name in discrete or name in left_out

        def any_value(message: Message) -> Any:
            if message["type"] != "sample" or message["name"] not in {*discrete, *left_out}:
                return None
            family = message["fn"]
            shape = family.shape(message["kwargs"]["sample_shape"])
            value = family.support.feasible_like(jnp.zeros(shape))
            return value.astype(int if family.is_discrete else float)

        # This run only hands the continuous latents, and terms free of the others, to the caller.
        with handlers.block(hide_fn=is_hidden), _WithoutDensity(set(elimination.units)):
            trace = handlers.trace(handlers.substitute(run, substitute_fn=any_value)).get_trace()
        values = {name: message["value"] for name, message in trace.items()}
        frames = [
            frame for message in trace.values() for frame in message.get("cond_indep_stack", ())
        ]
        sized = Arguments(
            {}, Static({}, plates={frame.name: frame.size for frame in frames}, gaps=self.gaps)
        )
        with handlers.block():
            read = partial(_log_probs, elimination)
            terms = _for_each_assignment(elimination, partial(run_model, run, sized), values, read)
        table = elimination.table(terms, _count_units(elimination, values))
        if self.rows is None:
            numpyro.factor("/".join(("", *discrete)), elimination.log_total(table))
        else:
            scores = jax.vmap(elimination.log_total)(table[:, None])
            # A row with a missing target still has its other terms.
            value = jnp.nan_to_num(values[self.rows])
            numpyro.sample(self.rows, _Scored(scores, value), obs=value)


class _WithoutDensity(Messenger):
    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self.names = names

    def process_message(self, message: Message) -> None:
        if message["type"] == "sample" and message["name"] in self.names:
            message["fn"] = message["fn"].mask(False)


class _Scored(dist.Distribution):
    """Rows whose log likelihoods have been worked out already."""

    pytree_data_fields = ("scores",)

    def __init__(self, scores: Any, value: Any) -> None:
        self.scores = scores
        super().__init__(scores.shape, jnp.shape(value)[1:], validate_args=False)

    @property
    def support(self) -> Any:
        return dist.constraints.independent(_Anything(), self.event_dim)

    def log_prob(self, value: Any) -> Any:
        return self.scores


class _Anything(dist.constraints.ParameterFreeConstraint):
    def __call__(self, value: Any) -> Any:
        return jnp.ones(jnp.shape(value), bool)


def _for_each_assignment(
    elimination: Elimination,
    run: Callable[..., dict[str, Site]],
    values: Mapping[str, Any],
    read: Callable[[dict[str, Site]], Any],
) -> Any:
    """`read(sites)`, stacked over the assignments, at these values of the continuous latents."""
    num_units = _count_units(elimination, values)

    def one(index: Any) -> Any:
        chosen = {**values, **elimination.assignment(index, num_units)}
        return read(run(lambda message: this_step(chosen[message["name"]], message)))

    return jax.vmap(one)(np.arange(math.prod(elimination.shape)))


def _count_units(elimination: Elimination, values: Mapping[str, Any]) -> int:
    """In a minibatch they are fewer than in the fit."""
    return jnp.size(values[elimination.local[0].name]) if elimination.local else 1


def _log_probs(elimination: Elimination, sites: dict[str, Site]) -> dict[str, Any]:
    return {name: _guarded_log_prob(sites[name]) for name in elimination.units}


def _guarded_log_prob(site: Site) -> jax.Array:
    """A class that sets a rate to zero, as in `Poisson(z * rate)`, would make the gradient NaN."""
    family = copy.copy(core(site.distribution))
    bounded = [n for n, c in family.arg_constraints.items() if hasattr(c, "lower_bound")]
    if site.role != "observed" or hasattr(family, "base_dist") or family.event_shape:
        return site.log_prob
    for name in vars(family).keys() & bounded:
        value = getattr(family, name)
        setattr(family, name, jnp.where(value == 0, jax.lax.stop_gradient(value), value))
    return replace(site, distribution=family.expand(site.distribution.batch_shape)).log_prob


def summed_out(bound: BoundModel) -> BoundModel:
    """What methods work on: the model itself, unless it has discrete latents."""
    return bound.derived(_summed_out) if bound.structure.discrete else bound


def _summed_out(bound: BoundModel) -> BoundModel:
    structure, elimination = bound.structure, plan_elimination(bound)
    if set(structure.layout) == set(structure.discrete):
        raise cannot_sum(bound, "it has no continuous latent to fit. Give a parameter a prior")
    by_row = (
        structure.target in elimination.units.keys() & structure.row_sites
        and not (elimination.joint or elimination.is_chain)
        and all(units is None for units in elimination.units.values())
        and elimination.local[0].shape == (structure.num_rows,)
    )
    rows_read_them = not elimination.units.keys().isdisjoint(structure.row_sites)
    if bound.source.weights is not None and rows_read_them and not by_row:
        raise cannot_sum(bound, "rows share them, and so cannot be given weights. Drop weights=")
    # The gaps of other observed sites are found again when the summed model is bound.
    concerned = {*structure.layout, *elimination.units}
    gaps = tuple(name for name in bound.arguments.static.gaps if name in concerned)
    continuous = set(structure.layout) - set(structure.discrete)
    if imputed := set(gaps) & continuous & set(elimination.units):
        raise cannot_sum(
            bound, f"they set the prior of the imputed {min(imputed)!r}. Mask its rows"
        )
    rows = structure.target if by_row else None
    function = _SummedOut(bound.source.function, elimination, rows, gaps)
    keeps_rows = by_row or structure.target not in elimination.units
    target = structure.target if keeps_rows else None
    return bind(replace(bound.source, function=function, target=target))


def with_discrete(bound: BoundModel, positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Positions of `summed_out(bound)`, (draws, size), with discrete values drawn given each."""
    inner = summed_out(bound)
    whole = np.zeros((len(positions), bound.size), bound.dtype)
    # The summed model's fingerprint tells one plan from another.
    drawn = at_positions(inner, _draw, (positions, split_key(key, len(positions))))
    for name, block in bound.layout.items():
        own = inner.layout.get(name)
        values = drawn[name] if own is None else positions[:, own.start : own.stop]
        whole[:, block.start : block.stop] = values.reshape(len(positions), -1)
    return whole


def _draw(inner: BoundModel, position_and_key: Any, data: Batch) -> dict[str, Any]:
    (position, key), elimination = position_and_key, elimination_of(inner)
    terms = at_assignments(inner, position, data, partial(_log_probs, elimination))
    return elimination.draw(elimination.table(terms, elimination.num_units), key)


def continuous_part(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """Positions, (draws, size), as those of `summed_out(bound)`."""
    if not bound.structure.discrete:
        return positions
    blocks = [bound.layout[name] for name in summed_out(bound).layout]
    return np.hstack([positions[:, block.start : block.stop] for block in blocks])


def elimination_of(inner: BoundModel) -> Elimination:
    """How a model that `summed_out` made sums its discrete latents."""
    assert isinstance(inner.source.function, _SummedOut)
    return inner.source.function.elimination


def at_assignments(
    inner: BoundModel, position: Any, data: Batch, read: Callable[[dict[str, Site]], Any]
) -> Any:
    """`read` of the original model's sites, stacked over the assignments, while tracing."""
    summed = inner.source.function
    assert isinstance(summed, _SummedOut)
    values = inner.constrain(position, data)
    values |= {site.name: jnp.zeros(site.shape) for site in summed.elimination.local}
    static = replace(data.arguments.static, gaps=summed.gaps)
    run = partial(run_model, summed.__wrapped__, replace(data.arguments, static=static))
    return _for_each_assignment(summed.elimination, run, values, read)
