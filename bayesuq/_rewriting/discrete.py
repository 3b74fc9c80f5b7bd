"""A model with discrete latents as a plain NumPyro model without them, and their draws."""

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

from bayesuq._analysis.findings import Finding, listed
from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.enumerated import Enumerated
from bayesuq._model.arguments import Arguments, Model, Static
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.coordinates import this_step
from bayesuq._model.evaluation import at_positions
from bayesuq._model.missing import OBSERVED, UNOBSERVED
from bayesuq._model.sites import Message, Site, run_model, site_name
from bayesuq._model.source import Batch
from bayesuq._seeds import split_key

NAME = "sum out"


@dataclass(frozen=True, eq=False)
class _SummedOut:
    """The model without its discrete sites. All terms that read them become one.

    Attributes:
        rows: The observed site under whose name that term has an entry per row, if it does.
        gaps: The sites with missing values that the sum must deal with.
    """

    __wrapped__: Model
    solver: Enumerated
    rows: str | None
    gaps: tuple[str, ...]

    def __call__(self, *args: Any, **keywords: Any) -> None:
        run, elimination = partial(self.__wrapped__, *args, **keywords), self.solver.plan
        discrete = self.solver.unknown
        left_out = {name + UNOBSERVED for name in elimination.units}

        def is_hidden(message: Message) -> bool:
            if message["type"] != "sample":
                return message["type"] == "deterministic"
            name = site_name(message["name"])
            is_summed = name.removesuffix(OBSERVED) in elimination.units and message["is_observed"]
            return is_summed or name in discrete or name in left_out

        def any_value(message: Message) -> Any:
            if message["type"] != "sample" or site_name(message["name"]) not in {
                *discrete,
                *left_out,
            }:
                return None
            family = message["fn"]
            shape = family.shape(message["kwargs"]["sample_shape"])
            value = family.support.feasible_like(jnp.zeros(shape))
            return value.astype(int if family.is_discrete else float)

        # This run only hands the continuous latents, and terms free of the others, to the caller.
        with handlers.block(hide_fn=is_hidden), _WithoutDensity(set(elimination.units)):
            trace = handlers.trace(handlers.substitute(run, substitute_fn=any_value)).get_trace()
        values = {site_name(name): message["value"] for name, message in trace.items()}
        frames = [
            frame for message in trace.values() for frame in message.get("cond_indep_stack", ())
        ]
        sized = Arguments(
            {}, Static({}, plates={frame.name: frame.size for frame in frames}, gaps=self.gaps)
        )

        def at(assignment: dict[str, Any]) -> dict[str, Site]:
            chosen = values | assignment
            return run_model(run, sized, lambda m: this_step(chosen[m["name"]], m))

        # In a minibatch the units are fewer than in the fit.
        local = elimination.local
        num_units = jnp.size(values[local[0].name]) // local[0].width if local else 1
        with handlers.block():
            table = self.solver.table(at, num_units)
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
        if message["type"] == "sample" and site_name(message["name"]) in self.names:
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


def summed_out(bound: BoundModel) -> BoundModel:
    """What methods work on: the model itself, unless it has discrete latents."""
    return bound.derived(_summed_out) if bound.structure.discrete else bound


def sum_of(bound: BoundModel) -> Enumerated | Finding:
    """How the model's discrete latents are summed, or why they cannot be."""
    return bound.derived(Enumerated.of, bound.structure.discrete)


def _summed_out(bound: BoundModel) -> BoundModel:
    structure, solver = bound.structure, sum_of(bound)

    def refusal(claim: str, remedy: str) -> Exception:
        opening = f"The discrete {listed(structure.discrete)} cannot be summed out of the model:"
        return Finding(NAME, claim, remedy=remedy).refusal(opening)

    if isinstance(solver, Finding):
        raise refusal(solver.claim, solver.remedy)
    if set(structure.layout) == set(structure.discrete):
        raise refusal("it has no continuous latent to fit", "Give a parameter a prior")
    elimination = solver.plan
    by_row = (
        structure.target in elimination.units.keys() & structure.row_sites
        and not (elimination.joint or elimination.is_chain)
        and all(units is None for units in elimination.units.values())
        and elimination.local[0].shape == (structure.num_rows,)
    )
    rows_read_them = not elimination.units.keys().isdisjoint(structure.row_sites)
    if bound.source.weights is not None and rows_read_them and not by_row:
        raise refusal("rows share them, and so cannot be given weights", "Drop weights=")
    # The gaps of other observed sites are found again when the summed model is bound.
    concerned = {*structure.layout, *elimination.units}
    gaps = tuple(name for name in bound.arguments.static.gaps if name in concerned)
    continuous = set(structure.layout) - set(structure.discrete)
    if imputed := set(gaps) & continuous & set(elimination.units):
        raise refusal(f"they set the prior of the imputed {min(imputed)!r}", "Mask its rows")
    rows = structure.target if by_row else None
    function = _SummedOut(bound.source.function, solver, rows, gaps)
    keeps_rows = by_row or structure.target not in elimination.units
    target = structure.target if keeps_rows and len(structure.targets) == 1 else None
    return bind(replace(bound.source, function=function, target=target))


def summing_finding(bound: BoundModel) -> Finding:
    if not bound.structure.discrete:
        return Finding(NAME, "the model has no discrete latent")
    claim = (
        f"the discrete {listed(bound.structure.discrete)} was summed out, and drawn exactly given "
        "each draw of the rest"
    )
    return Finding(NAME, claim)


def with_discrete(bound: BoundModel, positions: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Positions of `summed_out(bound)`, (draws, size), with discrete values drawn given each."""
    whole = np.zeros((len(positions), bound.size), bound.dtype)
    whole[:, _continuous(bound)] = positions
    return at_positions(bound, _draw, (whole, split_key(key, len(whole))), solver=sum_of(bound))


def _draw(bound: BoundModel, position_and_key: Any, data: Batch, *, solver: Enumerated) -> Any:
    given = Given.at(bound, position_and_key[0], data)
    return given.position(solver.draw(given, position_and_key[1]))


def continuous_part(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """Positions, (draws, size), as those of `summed_out(bound)`."""
    return positions[:, _continuous(bound)] if bound.structure.discrete else positions


def _continuous(bound: BoundModel) -> np.ndarray:
    blocks = [bound.layout[name] for name in summed_out(bound).layout]
    return np.concatenate([np.arange(block.start, block.stop) for block in blocks])
