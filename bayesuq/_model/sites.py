"""Running a model under NumPyro's handlers, and reading its sites."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.primitives import Messenger

from bayesuq._errors import UnsupportedModelError
from bayesuq._families.censoring import CENSORED, observation
from bayesuq._families.corrections import corrected
from bayesuq._families.joint import margin_log_prob
from bayesuq._families.wrappers import core, scorable, unwrap, with_trailing_axes
from bayesuq._model.arguments import Arguments, Model
from bayesuq._model.layers import Layer, Run, running
from bayesuq._model.missing import Gaps
from bayesuq._model.unsampled import Unsampled

Message = dict[str, Any]
Role = Literal["latent", "observed", "factor", "deterministic"]
_TRACER = re.compile(
    r"[\W_]*(?:[A-Z][A-Za-z]*Tracer|Traced)[<(].*?(?=(?:_(?:un)?observed)?$)", re.S
)
_NUMBERS = (jax.Array, np.ndarray, np.number, int, float)


@dataclass(frozen=True, eq=False)
class Site:
    """One statement of a model, as it ran.

    Attributes:
        role: What the statement is.
        value: Its value, constrained.
        distribution: Without masks and `to_event`, so as elementwise as it can be.
        mask: Which batch elements count: a Python bool, or an array that broadcasts to them.
        scale: What the log probability of each is multiplied by, row weights included.
        unconstrained: A latent's value before its bijection.
        log_volume: The log Jacobian of the map to that value from a method's coordinates.
        plates: The sizes of the plates around it, by name.
        plate_axes: The axis of its value that each plate runs along, counted from the end.
        scanned: Whether it ran inside NumPyro's `scan`.
        initial: What a module's own initialiser gave to these weights, if they are a module's.
        updated: The value of carried state once the model has run.
        known: Which elements of a multivariate normal or t count, if some are missing.
    """

    role: Role
    value: Any
    distribution: Any = None
    mask: Any = True
    scale: Any = 1.0
    unconstrained: Any = None
    log_volume: Any = 0.0
    plates: Mapping[str, int] = field(default_factory=dict)
    plate_axes: Mapping[str, int] = field(default_factory=dict)
    scanned: bool = False
    initial: Any = None
    updated: Any = None
    known: Any = None

    @property
    def weight(self) -> Any:
        """Mask times scale; broadcasts against `log_prob`."""
        return self.mask * self.scale

    @cached_property
    def log_prob(self) -> jax.Array:
        """Masked and scaled, in the shape of the batch."""
        if self.known is None:
            exact = corrected(self.distribution)
            masked = exact if self.mask is True else exact.mask(self.mask)
            log_prob = masked.log_prob(scorable(self.distribution, self.value))
        else:
            log_prob = self.mask * margin_log_prob(self.distribution, self.value, self.known)
        if isinstance(self.scale, float) and self.scale == 1.0:
            return log_prob
        return self.scale * jnp.where(self.scale == 0, 0.0, log_prob)

    @cached_property
    def log_jacobian(self) -> Any:
        """Of the map from a position to its value, summed."""
        if self.unconstrained is None:
            return 0.0
        if not self.is_bounded:
            return self.log_volume
        bijection = bijection_to(self.distribution.support)
        own = jnp.sum(bijection.log_abs_det_jacobian(self.unconstrained, self.value))
        return own + self.log_volume

    @property
    def log_jacobians(self) -> Any:
        """Of its own bijection alone, in the shape of the batch."""
        bijection = bijection_to(self.distribution.support)
        terms = bijection.log_abs_det_jacobian(self.unconstrained, self.value)
        return jnp.broadcast_to(terms, self.log_prob.shape)

    @property
    def is_bounded(self) -> bool:
        """Whether its value differs from its unconstrained value."""
        support = self.distribution.support
        return getattr(support, "base_constraint", support) is not dist.constraints.real

    @property
    def in_support(self) -> jax.Array:
        """Per batch element; masked elements pass."""
        value = observation(self.distribution, self.value)[0]
        value = value if self.known is None else jnp.where(self.known, value, 0)
        return jnp.logical_or(self.distribution.support(value), jnp.logical_not(self.mask))

    @property
    def outcome(self) -> tuple[Any, Any]:
        """The distribution of an observed value before any censoring, and which elements score.

        Its shape is the value's, without the axis of an interval's two bounds.
        """
        distribution, scored = self.distribution, self.mask
        base = core(distribution)
        value, lower, upper = observation(distribution, self.value)
        if isinstance(base, CENSORED):
            scored = jnp.logical_and(scored, ~((lower < upper) | (lower > upper)))
            distribution = base.base_dist
        batch_shape = jnp.shape(value)[: jnp.ndim(value) - distribution.event_dim]
        batch_shape = np.broadcast_shapes(batch_shape, distribution.batch_shape)
        return distribution.expand(batch_shape), jnp.broadcast_to(scored, batch_shape)

    @property
    def bounded_value(self) -> tuple[Any, Any, Any]:
        """The outcome and its two bounds, for `with_bounds`. They are infinite under a mask."""
        value, lower, upper = observation(self.distribution, jnp.asarray(self.value))
        mask = with_trailing_axes(self.mask, self.outcome[0].event_dim)
        mask = mask if self.known is None else mask & self.known
        return value, jnp.where(mask, lower, -jnp.inf), jnp.where(mask, upper, jnp.inf)


def weighted(sites: dict[str, Site], names: tuple[str, ...], weights: Any) -> dict[str, Site]:
    """The sites, with each row of the named ones scaled by its weight, if they still hold rows."""
    for name in names if weights is not None else ():
        if (site := sites[name]).log_prob.shape[:1] == jnp.shape(weights):
            scale = site.scale * with_trailing_axes(weights, site.log_prob.ndim - 1)
            sites = sites | {name: replace(site, scale=scale)}
    return sites


def log_joint(sites: Mapping[str, Site]) -> Any:
    """These sites' part of the log density of a position."""
    scored = (site for site in sites.values() if site.role != "deterministic")
    return sum((site.log_prob.sum() + site.log_jacobian for site in scored), jnp.zeros(()))


def factor_site(log_factor: Any) -> Site:
    """A site that adds a number to the log density, as `numpyro.factor` does."""
    return Site("factor", jnp.zeros(0), dist.Unit(log_factor, validate_args=False))


def per_row(log_prob: Any, num_rows: int) -> Any:
    return log_prob.reshape(num_rows, -1).sum(axis=1)


def unscaled_log_prob(site: Site) -> Any:
    """Like a row's weight, `handlers.scale` says how much it counts and not how likely it is."""
    return replace(site, scale=1.0).log_prob


def _is_finite(support: Any) -> bool:
    return support is dist.constraints.boolean or isinstance(
        support, dist.constraints.integer_interval
    )


class WholeNumbers(Transform):
    """A discrete site's value is stored in a position as a float. No method ever moves it."""

    def __init__(self, support: Any) -> None:
        self.least = getattr(support, "lower_bound", 0)
        self.greatest = getattr(support, "upper_bound", 1)

    def __call__(self, x: Any) -> Any:
        return jnp.clip(jnp.round(x), self.least, self.greatest).astype(int)

    def _inverse(self, y: Any) -> Any:
        return jnp.asarray(y, float)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.zeros(())

    def tree_flatten(self) -> Any:
        return (self.least, self.greatest), (("least", "greatest"), {})


def bijection_to(support: Any) -> Transform:
    """NumPyro's `biject_to`, which also serves finite supports."""
    return WholeNumbers(support) if _is_finite(support) else biject_to(support)


def bijection_of(message: Message) -> tuple[Transform, tuple[int, ...]]:
    """A latent's map from the real numbers, and the shape of its input."""
    name, support = message["name"], message["fn"].support
    if support is not None and support.is_discrete and not _is_finite(support):
        raise UnsupportedModelError(
            f"Site {name!r} is discrete, not observed, and has no finite set of values to sum "
            "over. If it is the target, pass its data. If it is latent, give it a bounded "
            "distribution, such as Categorical, Binomial or DiscreteUniform."
        )
    try:
        bijection = bijection_to(support)
    except NotImplementedError:
        raise UnsupportedModelError(
            f"Site {name!r} has the support {support}, which NumPyro cannot map to the real "
            "numbers. Reparameterise it, for example with numpyro.handlers.reparam."
        ) from None
    shape = message["fn"].shape(message["kwargs"].get("sample_shape") or ())
    return bijection, tuple(bijection.inverse_shape(shape))


class WholePlates(Messenger):
    """Makes every plate cover all of its members, and resizes those that hold rows."""

    def __init__(self, model: Model, sizes: Mapping[str, int]) -> None:
        super().__init__(model)
        self.sizes = sizes
        self.excess: dict[str, float] = {}

    def process_message(self, message: Message) -> None:
        if message["type"] == "plate":
            declared = message["args"][0]
            size = self.sizes.get(message["name"], declared)
            message["args"], message["value"] = (size, None), jnp.arange(size)
            self.excess[message["name"]] = declared / size
        elif message["type"] == "subsample":
            message["kwargs"]["event_dim"] = None
        elif message["type"] == "sample":
            # A resized plate takes itself for a subsample, and has scaled the site up.
            for frame in message["cond_indep_stack"]:
                excess = self.excess.get(frame.name, 1.0)
                if excess != 1.0:
                    message["scale"] = message["scale"] / excess


class _WideCarries(Messenger):
    """Widens a carry of 32 bits in NumPyro's `scan`, which would not hold what its steps give."""

    def process_message(self, message: Message) -> None:
        if message["type"] == "control_flow" and message["fn"] is scan_wrapper:
            step, start, *rest = message["args"]

            def widened_step(carry: Any, each: Any) -> Any:
                carry, result = step(carry, each)
                return jax.tree.map(_widened, carry), result

            message["args"] = widened_step, jax.tree.map(_widened, start), *rest


def _widened(leaf: Any) -> Any:
    wide = {"int32": int, "float32": float}.get(str(getattr(leaf, "dtype", "")))
    return leaf if wide is None or not jax.config.jax_enable_x64 else jnp.asarray(leaf, wide)


def site_name(written: str) -> str:
    """Without the counter in a name such as f"y_{t}" inside `scan`, where t has no one value."""
    return _TRACER.sub("", written, count=1) or "step"


def run_model(
    model: Model,
    arguments: Arguments,
    latent: Callable[[Message], Any],
    *,
    key: Any = None,
    layers: dict[str, Layer] | None = None,
) -> dict[str, Site]:
    """Run a model, while tracing, with the value that `latent` gives for each latent site.

    Given `layers`, it lists the model's layers there, and tags the values that have no prior.
    """
    gaps, free = Gaps(arguments.static.gaps), set()

    def substitute(message: Message) -> Any:
        if message["type"] != "sample":
            return None
        message["name"] = site_name(message["name"])
        if (placeholder := gaps.placeholder(message)) is not None or message["value"] is not None:
            return placeholder
        free.add(message["name"])
        return latent(message)

    def call() -> Any:
        with running(Run(arguments.static.mode, {} if layers is None else layers)):
            return arguments.call(model)

    unsampled = Unsampled(call, arguments, latent, tag=layers is not None)
    wrapped = WholePlates(_WideCarries(unsampled), arguments.static.plates)
    seeded = handlers.seed(wrapped, 0 if key is None else key)
    trace = handlers.trace(handlers.substitute(seeded, substitute_fn=substitute)).get_trace()
    sites = {
        site_name(name): _read(message, unsampled.initial(name), name in free)
        for name, message in trace.items()
        if message["type"] == "sample"
        or (message["type"] == "deterministic" and isinstance(message["value"], _NUMBERS))
    }
    updated = unsampled.updated()
    for name, (distribution, value) in unsampled.carried.items():
        initial = distribution.initial
        sites[name] = Site(
            "latent", value, distribution, initial=initial, updated=updated.get(name)
        )
    return gaps.applied(sites)


def _read(message: Message, initial: Any, is_free: bool) -> Site:
    if message["type"] == "deterministic":
        value, frames = jnp.asarray(message["value"]), message.get("cond_indep_stack", ())
        # Nothing tells its batch axes from its event's, unless the plates take them all.
        frames = frames if len(frames) == value.ndim else ()
        plates, axes = {f.name: f.size for f in frames}, {f.name: f.dim for f in frames}
        return Site("deterministic", value, plates=plates, plate_axes=axes)
    scanned = bool(message.get("_control_flow_done"))
    # The batch shapes of distributions stacked by `scan` are too loose to rebuild from.
    distribution, mask = (message["fn"], True) if scanned else unwrap(message["fn"])
    # A value that `handlers.substitute` gave is held fixed, and its density still counts.
    role: Role = "observed" if message["is_observed"] else "latent" if is_free else "factor"
    # `reparam` leaves auxiliary observations behind, such as a masked Delta.
    if isinstance(core(distribution), dist.Unit) or (role == "observed" and mask is False):
        role = "factor"
    scale = 1.0 if message["scale"] is None else message["scale"]
    scale = with_trailing_axes(scale, message["fn"].event_dim - distribution.event_dim)
    # Scores ignore how much a row counts, but a scale of zero is a mask by another name.
    if role != "latent" and np.ndim(scale) and not scanned and mask is not False:
        mask = jnp.logical_and(mask, scale != 0)
    return Site(
        role,
        message["value"],
        distribution,
        mask,
        scale,
        plates={frame.name: frame.size for frame in message["cond_indep_stack"]},
        plate_axes={
            frame.name: frame.dim - message["fn"].event_dim for frame in message["cond_indep_stack"]
        },
        scanned=scanned,
        initial=initial,
    )
