"""What tracing a model shows: its sites, what they depend on, and what cannot be supported."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesuq._errors import BayesuqError, DataError, UnsupportedModelError
from bayesuq._families.censoring import observation
from bayesuq._families.wrappers import can_sample, core, parts_of, unwrap
from bayesuq._jaxpr.fingerprint import fingerprint
from bayesuq._jaxpr.graph import trace
from bayesuq._jaxpr.known_forms import require_known_forms
from bayesuq._jaxpr.origins import NETWORK, Dataflow, Origin, Origins, names
from bayesuq._jaxpr.primitives import count_work, largest_factorisation
from bayesuq._model.arguments import Arguments, Model, is_numbers
from bayesuq._model.coordinates import Layout, refuse_huge_matrix, sites_at, sites_with
from bayesuq._model.layers import Layer
from bayesuq._model.missing import Imputed
from bayesuq._model.sites import Role, Site, WholeNumbers, bijection_to
from bayesuq._model.traced_arguments import model_failure
from bayesuq._model.unsampled import KEY_TAG, PARAM_TAG, STATE_TAG
from bayesuq._runtime.programs import compile_cached, tracing


@dataclass(frozen=True)
class SiteFacts:
    """A site's role, shapes and family, and the origins of its parts.

    `values` is a discrete latent's least value, and how many it can take.
    """

    role: Role
    shape: tuple[int, ...]
    batch_shape: tuple[int, ...] = ()
    outcome_shape: tuple[int, ...] = ()
    family: str = ""
    plates: Mapping[str, int] = field(default_factory=dict)
    plate_axes: Mapping[str, int] = field(default_factory=dict)
    can_sample: bool = True
    values: tuple[int, int] | None = None
    scanned: bool = False
    masked: bool = False
    value_from: Origins = frozenset()
    distribution_from: Origins = frozenset()
    mask_from: Origins = frozenset()
    density_from: Origins = frozenset()

    @property
    def parents(self) -> frozenset[str]:
        """The latent sites that its distribution is computed from."""
        return names(self.distribution_from, "latent")

    @property
    def reads(self) -> frozenset[str]:
        """The latent sites that its term of the log density is computed from."""
        return names(self.density_from, "latent")

    @property
    def is_factor(self) -> bool:
        """Observing a constant, as in the "ones trick", is a factor by another name."""
        return self.role == "factor" or (self.role == "observed" and not self.value_from)

    @property
    def holds_data(self) -> bool:
        """Whether it observes an array that is computed from arguments alone."""
        return (
            self.role == "observed"
            and len(self.shape) > 0
            and bool(names(self.value_from, "argument"))
            and not names(self.value_from, "latent")
        )


@dataclass(frozen=True)
class Structure:
    """A model on its data.

    Attributes:
        fingerprint: A hash of the traced program with its constants, so it changes with the
            model's code, globals and shapes, but not with the values of traced arguments.
        has_callbacks: Whether it calls Python, so that the fingerprint holds in one process only.
        used: The traced arguments that the density depends on.
        work: Roughly the operations in one evaluation; infinite if that depends on the position.
        unsampled: The tags of the values without a prior that the density depends on.
        layers: The dropout and normalisation layers that could be seen.
        targets: The observed site to predict, if there is one; or all that share out its rows.
        row_sites: The observed sites that score each of the `num_rows` rows.
        row_factors: The factors that seem to have a term for each row, as for censoring.
    """

    layout: Layout
    sites: Mapping[str, SiteFacts]
    dataflow: Dataflow
    used: frozenset[str]
    fingerprint: str
    uses_float32: bool
    has_callbacks: bool
    work: float
    unsampled: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()
    targets: tuple[str, ...] = ()
    row_sites: tuple[str, ...] = ()
    row_factors: tuple[str, ...] = ()
    num_rows: int | None = None

    @property
    def target(self) -> str | None:
        return self.targets[0] if self.targets else None

    @property
    def size(self) -> int:
        return sum(block.stop - block.start for block in self.layout.values())

    @property
    def discrete(self) -> tuple[str, ...]:
        """The latent sites with finitely many values. Methods see a model that sums them out."""
        return tuple(name for name in self.layout if self.sites[name].values)

    @property
    def improper(self) -> tuple[str, ...]:
        """The latent sites whose priors do not integrate to one."""
        # A user's own class may be proper without a sampler; NumPyro's never is.
        return tuple(
            name
            for name, facts in self.sites.items()
            if name in self.layout
            and (facts.masked or (not facts.can_sample and hasattr(dist, facts.family)))
        )

    @property
    def unsampleable(self) -> frozenset[str]:
        """The latent sites whose prior cannot be sampled."""
        return frozenset(name for name in self.layout if not self.sites[name].can_sample)

    def ancestors(self, name: str) -> frozenset[str]:
        """The latent sites from which a site's distribution is computed, at any remove."""
        found, new = frozenset[str](), self.sites[name].parents
        # Sites in one `scan` may be each other's parents.
        while new:
            found |= new
            new = frozenset().union(*(self.sites[parent].parents for parent in new)) - found
        return found

    def latents_read(self, name: str) -> frozenset[str]:
        """The other latent sites that a site's term is computed from, at any remove."""
        in_value = names(self.sites[name].value_from, "latent") - {name}
        return self.ancestors(name).union(in_value, *map(self.ancestors, in_value))

    def observed_arguments(self, sites: Iterable[str]) -> frozenset[str]:
        """The arguments from which these sites' values are computed."""
        return frozenset().union(*(names(self.sites[n].value_from, "argument") for n in sites))

    @property
    def has_hidden_layer(self) -> bool:
        return any(NETWORK in site.distribution_from for site in self.sites.values())


def analyse(model: Model, arguments: Arguments, layout: Layout, dtype: np.dtype) -> Structure:
    """Trace the model at a symbolic position and follow every dependence."""
    facts: dict[str, SiteFacts] = {}
    keys: list[tuple[str, str]] = []
    distributions: list[Any] = []
    layers: dict[str, Layer] = {}

    def outputs(blocks: list[Any], arrays: list[Any], buffers: Any) -> list[Any]:
        named = dict(zip(arguments.arrays, arrays, strict=True))
        traced = replace(arguments, arrays=named, buffers=buffers)
        apart = dict(zip(layout, blocks, strict=True))
        found = {}
        for name, site in sites_with(model, apart, traced, layers=layers).items():
            facts[name] = _facts(name, site)
            distributions.append(site.distribution)
            found.update({(name, part): value for part, value in _parts(site).items()})
        keys.extend(found)
        return list(found.values())

    blocks = [jax.ShapeDtypeStruct(block.shape, dtype) for block in layout.values()]
    try:
        with tracing(dtype):
            require_known_forms()
            graph = trace(outputs, blocks, list(arguments.arrays.values()), arguments.buffers)[0]
            program = fingerprint(graph, (model, arguments.static.values), distributions)
    except BayesuqError:
        raise
    except Exception as error:
        raise model_failure(error, model, arguments.values) from error
    digest = hashlib.sha256(repr((program, keys, list(arguments.arrays), facts)).encode())

    dataflow = Dataflow(closed_over_data=not arguments.arrays)
    inputs = [frozenset({Origin("latent", name)}) for name in layout]
    inputs += [frozenset({Origin("argument", name)}) for name in arguments.arrays]
    inputs += [frozenset() for _ in jax.tree.leaves(arguments.buffers)]
    origins = dict(zip(keys, dataflow.through(graph, inputs), strict=True))
    for (name, part), found in origins.items():
        facts[name] = replace(facts[name], **{f"{part}_from": found})  # type: ignore[arg-type]
    density = frozenset().union(*(found for key, found in origins.items() if key[1] == "density"))
    kinds = (KEY_TAG, PARAM_TAG, STATE_TAG)
    unsampled = tuple(sorted(tag for tag in names(density, "tag") if tag.startswith(kinds)))
    _refuse_obs_mask(facts)
    used = names(density, "argument")
    work = count_work(graph)
    refuse_huge_matrix(largest_factorisation(graph))
    flags = program.uses_float32, program.has_callbacks
    structure = Structure(layout, facts, dataflow, used, digest.hexdigest(), *flags, work)
    structure = replace(structure, unsampled=unsampled, layers=tuple(layers.values()))
    return _with_static_origins(model, arguments, structure, dtype)


def _parts(site: Site) -> dict[str, Any]:
    if site.role == "deterministic":
        return {"value": site.value}
    parts = {"value": site.value, "density": site.log_prob.sum() + site.log_jacobian}
    distribution = site.distribution
    if site.role == "observed" and not site.scanned:
        distribution, parts["mask"] = site.outcome
    # The density of a value that depends on nothing shows what the distribution depends on.
    value = observation(site.distribution, site.value)[0]
    anything = jnp.zeros_like(value, int if distribution.is_discrete else float)
    parts["distribution"] = distribution.log_prob(anything)
    return parts


def _facts(name: str, site: Site) -> SiteFacts:
    if site.role == "deterministic":
        return SiteFacts(
            site.role, site.value.shape, plates=site.plates, plate_axes=site.plate_axes
        )
    shape, expected = jnp.shape(site.value), site.distribution.shape()
    if site.role == "observed" and shape and not site.scanned:
        _refuse_broadcast(name, shape, expected)
    return SiteFacts(
        site.role,
        shape,
        site.log_prob.shape,
        outcome_shape=jnp.shape(observation(site.distribution, site.value)[0]),
        family=type(core(unwrap(site.distribution)[0])).__name__,
        plates=site.plates,
        plate_axes=site.plate_axes,
        can_sample=site.role != "latent" or _can_sample(site),
        values=_values(name, site) if site.role == "latent" else None,
        scanned=site.scanned,
        masked=site.mask is not True or unwrap(site.distribution)[1] is not True,
    )


def _values(name: str, site: Site) -> tuple[int, int] | None:
    bijection = bijection_to(site.distribution.support)
    if not isinstance(bijection, WholeNumbers):
        return None
    ends = bijection.least, bijection.greatest
    if any(isinstance(end, jax.core.Tracer) or np.ptp(end) for end in ends):
        raise UnsupportedModelError(
            f"Site {name!r} is discrete and not observed, and its range is computed or varies, so "
            "it cannot be summed out. If it is the target, pass its data. If it is latent, give "
            "its bounds as Python ints, such as len(y) - 1."
        )
    least, greatest = (int(np.max(end)) for end in ends)
    return least, greatest - least + 1


def _can_sample(site: Site) -> bool:
    # Only inside `scan` is a mask still part of the distribution.
    masked = site.scanned and any(
        isinstance(part, dist.MaskedDistribution) and unwrap(part)[1] is False
        for part in parts_of(site.distribution)
    )
    own = (
        site.distribution.base_dist if isinstance(site.distribution, Imputed) else site.distribution
    )
    return site.mask is not False and not masked and can_sample(own)


def _refuse_broadcast(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    try:
        fits = math.prod(np.broadcast_shapes(shape, expected)) == math.prod(shape)
    except ValueError:
        fits = False
    if not fits:
        raise DataError(
            f"Site {name!r} observes a value of shape {shape}, but its distribution has shape "
            f"{expected}, so rows would not be matched one to one. Give both the same shape: "
            "flatten a column of shape (n, 1) with .ravel()."
        )


def _refuse_obs_mask(facts: Mapping[str, SiteFacts]) -> None:
    for name in facts:
        halves = [facts.get(name + suffix) for suffix in ("_observed", "_unobserved")]
        if all(half and half.role == "latent" for half in halves):
            raise DataError(f"Site {name!r} has an obs_mask and no data. Pass both, or neither.")


def _with_static_origins(
    model: Model, arguments: Arguments, structure: Structure, dtype: np.dtype
) -> Structure:
    """Find observed values that come from untraced arrays, by reordering each array in turn."""
    arrays = {n: v for n, v in arguments.static.values.items() if is_numbers(v) and v.ndim}
    sites = dict(structure.sites)
    unexplained = [
        n for n, site in sites.items() if site.role == "observed" and not site.value_from
    ]
    if not (arrays and unexplained):
        return structure

    def values(arguments: Arguments) -> list[Any]:
        found = sites_at(model, structure.layout, jnp.zeros(structure.size), arguments)
        return [found[name].value for name in unexplained]

    def evaluate(arguments: Arguments) -> list[np.ndarray]:
        key = (structure.fingerprint, "observed values")
        return compile_cached(key, values, (arguments,), dtype, quick=True).numpy(arguments)

    before = evaluate(arguments)
    for argument, array in arrays.items():
        if not any(sites[name].shape[:1] == array.shape[:1] for name in unexplained):
            continue
        after = evaluate(arguments.updated({argument: np.roll(array, 1, axis=0)}))
        for name, old, new in zip(unexplained, before, after, strict=True):
            if not np.array_equal(old, new, equal_nan=True):
                found = sites[name].value_from | {Origin("argument", argument)}
                sites[name] = replace(sites[name], value_from=found)
    return replace(structure, sites=sites)
