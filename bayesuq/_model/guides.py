"""A NumPyro guide as pure functions of one flat vector of its parameters.

An autoguide stores a trace of the model the first time that it is called. Every run here works on
a fresh copy, inside the traced program, so the user's object never changes and the compiled code
serves any data of the same shape.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import autoguide
from numpyro.primitives import Messenger

from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._families.wrappers import parts_of
from bayesuq._jaxpr import graph
from bayesuq._jaxpr.fingerprint import fingerprint
from bayesuq._model.arguments import parameters
from bayesuq._model.bound import BoundModel
from bayesuq._model.sites import Message, WholePlates
from bayesuq._model.source import Batch
from bayesuq._runtime.code_hash import notice_changes
from bayesuq._runtime.programs import compile_cached, tracing

_FAR = 5.0


@dataclass(frozen=True)
class Guide:
    """A guide that has been checked against a model. Equal guides compute the same thing.

    Attributes:
        fingerprint: A hash of the traced guide, so it changes with its code and settings.
        initial: (count,) the parameters that it starts from, unconstrained.
        has_density: Whether the density of its draws is known.
        reaches_support: Whether it can draw every value that the model allows.
        sample: From (parameters, key, data) to the latents' values and their log density.
    """

    fingerprint: str
    initial: np.ndarray = field(compare=False)
    has_density: bool = field(compare=False)
    reaches_support: bool = field(compare=False)
    sample: Callable[..., Any] = field(compare=False)

    @classmethod
    def read(cls, bound: BoundModel, source: Any, key: np.ndarray) -> Self:
        """Trace `source`, an autoguide or a function of the model's arguments, or refuse it."""
        has_density = False

        @jax.jit
        def describe(key: Any, data: Batch) -> Any:
            nonlocal has_density
            trace = _run(source, key, data)
            _refuse_mismatch(bound, trace)
            has_density = _has_density(bound, source, trace)
            drawn = _values(bound.layout, trace), _log_density(trace)
            return _initial(trace), _compare_supports(bound, trace, data), drawn

        inputs = (key, bound.data)
        notice_changes(source)
        try:
            with tracing(bound.dtype):
                text = fingerprint(graph.trace(describe, *inputs)[0], source).text
        except BayesuqError:
            raise
        except Exception as error:
            first_line = next(iter(str(error).strip().splitlines()), "")
            raise DataError(
                f"The guide raised {type(error).__name__} ({first_line}). It must take the model's "
                "arguments by name, use jax.numpy on them, and suit the model."
            ) from error
        program = compile_cached(
            text, lambda *inputs: describe(*inputs)[:2], inputs, bound.dtype, quick=True
        )
        initial, (reaches, moves) = program.numpy(*inputs)
        leaves, structure = jax.tree.flatten(initial)
        if not leaves:
            raise DataError("The guide has nothing to learn. Declare it with numpyro.param.")
        moving = [name for name in moves if moves[name]]
        if moving and isinstance(source, autoguide.AutoGuide):
            raise UnsupportedModelError(
                f"The support of site {moving[0]!r} depends on another latent, but an autoguide "
                "fixes supports once. Use mean_field or full_rank, or write the guide by hand."
            )
        shapes = [leaf.shape for leaf in leaves]
        # Jitted so that it is traced once, however many programs use it.
        sample = jax.jit(partial(_sample, source, tuple(bound.layout), structure, shapes))
        flat = np.concatenate([leaf.ravel() for leaf in leaves], dtype=float)
        return cls(text, flat, has_density, bool(reaches), sample)

    def __call__(self, bound: BoundModel, flat: Any, key: Any, data: Batch) -> Any:
        """The negative ELBO of one draw, as NumPyro's `Trace_ELBO` has it, but with weights."""
        values, log_q = self.sample(flat, key, data)
        terms = bound.terms(bound.unconstrain(values, data), data)
        return log_q - terms.prior - terms.rows - terms.rest

    def draw(self, bound: BoundModel, flat: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        """One position (size,), and the guide's log density of it. Traceable."""
        values, log_q = self.sample(flat, key, data)
        position = bound.unconstrain(values, data)
        return position, log_q + bound.terms(position, data).jacobian


def build(bound: BoundModel, guide: Callable[..., Any]) -> Any:
    """Call `guide` on the model if it is an autoguide's class or a factory; else return it."""
    target = guide.func if isinstance(guide, partial) else guide
    is_class = inspect.isclass(target) and issubclass(target, autoguide.AutoGuide)
    required = [
        name
        for name, parameter in inspect.signature(guide).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    takes_model = len(required) == 1 and required[0] not in parameters(bound.source.function)
    if not (is_class or takes_model):
        return guide
    remedy = "Pass an autoguide, a function from the model to one, or a function that takes the "
    remedy += "model's arguments by the same names."
    try:
        built = guide(bound.source.function)
    except Exception as error:
        raise DataError(f"guide(model) raised {error!r}. {remedy}") from error
    if not callable(built):
        raise DataError(f"guide(model) returned {built!r}, which is not a guide. {remedy}")
    return built


def _fresh(guide: Any) -> Any:
    """A copy of `guide` that has never seen data."""
    if isinstance(guide, Messenger):
        guide = copy.copy(guide)
        guide.fn = _fresh(guide.fn)
    elif isinstance(guide, autoguide.AutoLaplaceApproximation):
        raise UnsupportedModelError(
            "AutoLaplaceApproximation cannot be part of another guide. Use the method laplace."
        )
    elif isinstance(guide, autoguide.AutoGuide):
        guide = copy.copy(guide)
        vars(guide).update({k: dict(v) for k, v in vars(guide).items() if isinstance(v, dict)})
        guide.prototype_trace = None
        guide.model = WholePlates(guide.model, {})
        if isinstance(guide, autoguide.AutoGuideList):
            guide._guides = [_fresh(part) for part in guide]  # noqa: SLF001
    return guide


def _run(
    source: Any, key: Any, data: Batch, unconstrained: Mapping[str, Any] | None = None
) -> dict[str, Message]:
    def substitute(message: Message) -> Any:
        if unconstrained is None or message["type"] != "param":
            return None
        return _bijection(message)(unconstrained[message["name"]])

    whole = WholePlates(partial(data.call, _fresh(source)), data.arguments.static.plates)
    substituted = handlers.substitute(handlers.seed(whole, key), substitute_fn=substitute)
    return handlers.trace(substituted).get_trace()


def _sample(
    source: Any,
    latents: tuple[str, ...],
    structure: Any,
    shapes: list[tuple[int, ...]],
    flat: Any,
    key: Any,
    data: Batch,
) -> tuple[dict[str, Any], Any]:
    pieces = jnp.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    leaves = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    trace = _run(source, key, data, structure.unflatten(leaves))
    return _values(latents, trace), _log_density(trace)


def _bijection(message: Message) -> Any:
    return biject_to(message["kwargs"].get("constraint", dist.constraints.real))


def _initial(trace: Mapping[str, Message]) -> dict[str, Any]:
    return {
        name: _bijection(message).inv(
            jax.tree.map(lambda x: jnp.asarray(x, float), message["value"])
        )
        for name, message in trace.items()
        if message["type"] == "param"
    }


def _samples(trace: Mapping[str, Message]) -> dict[str, Message]:
    return {name: message for name, message in trace.items() if message["type"] == "sample"}


def _values(latents: Iterable[str], trace: Mapping[str, Message]) -> dict[str, Any]:
    return {name: trace[name]["value"] for name in latents}


def _log_density(trace: Mapping[str, Message]) -> Any:
    total: Any = 0.0
    for message in _samples(trace).values():
        # A flow keeps its forward pass as intermediates, since it may have no inverse.
        extra = [message["intermediates"]] if message["intermediates"] else []
        scale = 1.0 if message["scale"] is None else message["scale"]
        total += jnp.sum(scale * message["fn"].log_prob(message["value"], *extra))
    return total


def _is_point(message: Message) -> bool:
    return any(isinstance(part, dist.Delta) for part in parts_of(message["fn"]))


def _has_density(bound: BoundModel, source: Any, trace: Mapping[str, Message]) -> bool:
    """Point masses have none, and auxiliary draws hide it, unless they only unpack one vector."""
    parts = list(source) if isinstance(source, autoguide.AutoGuideList) else [source]
    unpacking = [part for part in parts if isinstance(part, autoguide.AutoContinuous)]
    packed = {f"_{part.prefix}_latent" for part in unpacking}
    samples = _samples(trace)
    auxiliary = {name for name, site in samples.items() if site["infer"].get("is_auxiliary")}
    if not auxiliary <= packed or any(_is_point(samples[name]) for name in auxiliary):
        return False
    points = [bound.layout[name] for name in bound.layout if _is_point(samples[name])]
    unpacked = sum(block.stop - block.start for block in points)
    return unpacked == sum(jnp.size(samples[name]["value"]) for name in auxiliary)


def _refuse_mismatch(bound: BoundModel, trace: Mapping[str, Message]) -> None:
    samples = _samples(trace)
    if missing := [name for name in bound.layout if name not in samples]:
        raise UnsupportedModelError(
            f"The guide does not sample {', '.join(map(repr, missing))}. It needs a "
            "numpyro.sample for every latent site of the model, under the same name."
        )
    for name, message in samples.items():
        if name in bound.layout:
            shape, expected = jnp.shape(message["value"]), bound.structure.sites[name].shape
            if shape != expected:
                raise UnsupportedModelError(
                    f"Site {name!r} has shape {shape} in the guide but {expected} in the model. "
                    "Give the guide's distribution the model's shape."
                )
        elif not (message["infer"].get("is_auxiliary") or message["is_observed"]):
            raise UnsupportedModelError(
                f"The guide samples {name!r}, which is not a latent site of the model. Remove it, "
                "or mark it with infer={'is_auxiliary': True}."
            )
        if not (message["is_observed"] or message["fn"].has_rsample or _is_point(message)):
            raise UnsupportedModelError(
                f"Gradients cannot pass through the guide's draw of {name!r}. Use a distribution "
                "that can be reparameterised, such as a transformed normal."
            )


def _compare_supports(bound: BoundModel, trace: Mapping[str, Message], data: Batch) -> Any:
    """Whether the guide can draw two distant positions, and which supports differ between them."""
    low, high = (bound.sites(jnp.full(bound.size, far), data) for far in (-_FAR, _FAR))
    reaches, moves = jnp.array(True), {}
    for name in bound.layout:
        # Only bounds are in question: rounding puts far values just off a simplex.
        support = trace[name]["fn"].support
        while isinstance(support, dist.constraints.independent):
            support = support.base_constraint
        if support.event_dim == 0:
            reaches &= jnp.all(support(low[name].value) & support(high[name].value))
        bounds = (jax.tree.leaves(sites[name].distribution.support) for sites in (low, high))
        moves[name] = jnp.array([jnp.any(a != b) for a, b in zip(*bounds, strict=True)], bool).any()
    return reaches, moves
