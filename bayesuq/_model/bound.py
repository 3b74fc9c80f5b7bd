"""A model and its data as pure functions of one flat, unconstrained vector."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._errors import DataError
from bayesuq._model import targets
from bayesuq._model.arguments import Arguments, Model, as_numbers, buffers_of, is_frame, is_numbers
from bayesuq._model.coordinates import Coordinates, Layout, fitted, flatten, this_step
from bayesuq._model.gaps import with_gaps
from bayesuq._model.labels import require_plates, with_codes
from bayesuq._model.sites import Site, per_row, run_model, weighted
from bayesuq._model.source import Batch, Source
from bayesuq._model.structure import Structure, analyse
from bayesuq._model.traced_arguments import MixedPrecision, trace_arguments
from bayesuq._model.treatment import Treatment, choose_treatment, is_single_precision
from bayesuq._model.unsampled import site_of
from bayesuq._runtime.code_hash import code_in, digest, notice_changes
from bayesuq._runtime.programs import Program, compile_cached, precision

Result = TypeVar("Result")

_MAX_SHORT_SUM = 10_000


class Terms(NamedTuple):
    """The parts of the log density. `rest` holds factors and observations that are not rows."""

    prior: jax.Array
    jacobian: jax.Array
    rows: jax.Array
    rest: jax.Array


@dataclass(frozen=True, eq=False)
class BoundModel:
    """A model on its data: what every engine works on. Make variants with `replace`.

    A *position* is a vector of shape (size,) in `coordinates`. Functions of `(position, data)` are
    pure. Pass them `data` as an argument of compiled code, so that the code serves other data.

    Attributes:
        source: What the user gave, with arrays and precision as they were settled.
        arguments: The model's arguments, on the host.
        data: The arguments and the rows' weights, on the device.
        code: What `untraced_code` gave when the model was bound.
    """

    source: Source
    arguments: Arguments
    structure: Structure
    treatment: Treatment
    coordinates: Coordinates
    data: Batch
    code: str = ""
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.source.dtype)

    @property
    def layout(self) -> Layout:
        return self.coordinates.layout

    @property
    def size(self) -> int:
        return self.coordinates.size

    @property
    def num_rows(self) -> int | None:
        return self.structure.num_rows

    @property
    def target(self) -> str:
        """The observed site to predict, or a refusal if there is none."""
        return self.structure.target or targets.refuse_no_target(self.structure)

    @property
    def row_terms(self) -> tuple[str, ...]:
        """The sites whose terms make up each row's log likelihood, and take its weight."""
        structure = self.structure
        return structure.row_sites + structure.row_factors * self.source.weighs_factors

    def sites(self, position: jax.Array, data: Batch) -> dict[str, Site]:
        """Each statement of the model as it runs at a position."""
        sites = self.coordinates.sites(self.source.function, position, data)
        return weighted(sites, self.row_terms, data.weights)

    def add_up(self, sites: Mapping[str, Site]) -> Terms:
        """The log density's parts, from the result of `sites`."""
        totals = dict.fromkeys(Terms._fields, jnp.zeros(()))
        for name, site in sites.items():
            if site.role != "deterministic":
                other = "rows" if name in self.row_terms else "rest"
                totals["prior" if site.role == "latent" else other] += site.log_prob.sum()
                totals["jacobian"] += site.log_jacobian
        return Terms(**totals)

    def terms(self, position: jax.Array, data: Batch) -> Terms:
        return self.add_up(self.sites(position, data))

    def log_density(self, position: jax.Array, data: Batch) -> jax.Array:
        prior, jacobian, rows, rest = self.terms(position, data)
        return prior + jacobian + rows + rest

    def row_log_likelihood(self, position: jax.Array, data: Batch) -> jax.Array:
        """Each row's log likelihood, (rows,), without its weight."""
        sites, names = self.sites(position, data.unweighted()), self.row_terms
        size = len(sites[names[0]].value)
        return sum((per_row(sites[name].log_prob, size) for name in names), jnp.zeros(()))

    def constrain(self, position: jax.Array, data: Batch) -> dict[str, jax.Array]:
        """The values of the latent and deterministic sites."""
        return {
            name: site.value
            for name, site in self.sites(position, data).items()
            if site.role in ("latent", "deterministic")
        }

    def unconstrain(self, values: Mapping[str, Any], data: Batch) -> jax.Array:
        """The position, in the model's own coordinates, at which the latents have these values."""
        sites = run_model(
            self.source.function, data.arguments, lambda m: this_step(fitted(values, m), m)
        )
        return flatten(self.structure.layout, sites)

    def compile(
        self,
        function: Callable[..., Any],
        /,
        *examples: Any,
        quick: bool = False,
        **static: Hashable,
    ) -> Program:
        """Compile `function(bound, *arguments, **static)` for arguments like `examples`.

        The program is kept for later fits of this model to data of the same shape, so `function`
        must read data from its arguments alone. `quick` compiles faster code that runs slower.
        """
        structure = self.structure
        roles = (structure.targets, self.row_terms, self.source.rows, self.treatment)
        settings = tuple(sorted(static.items()))
        key = (
            structure.fingerprint,
            self.code,
            roles,
            self.coordinates,
            function,
            settings,
            code_in((function, settings)),
        )
        short_sums = (
            max(self.size, self.num_rows or 0) <= _MAX_SHORT_SUM
            and not self.treatment.train_stochastically
            and any(isinstance(example, Batch) for example in examples)
            and self.dtype == np.float64
        )
        whole = partial(function, self, **static)
        return compile_cached(key, whole, examples, self.dtype, quick=quick, short_sums=short_sums)

    @cached_property
    def density(self) -> Program:
        """The log density and its gradient, from a position and the data."""
        return self.compile(_value_and_grad, np.zeros(self.size, self.dtype), self.data)

    def value_and_grad(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density and its gradient, (size,), as NumPy values."""
        value, gradient = self.density.numpy(np.asarray(position, self.dtype), self.data)
        return float(value), gradient

    def derived(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """`function(self, *arguments)`, worked out once. A variant works it out anew."""
        key = (function, arguments)
        if key not in self._derived:
            self._derived[key] = function(self, *arguments)
        return self._derived[key]

    def astype(self, dtype: str) -> "BoundModel":
        """The same model in another precision."""
        return self if dtype == self.source.dtype else self.derived(_in_precision, dtype)

    def with_data(self, values: Mapping[str, Any], weights: np.ndarray | None) -> "BoundModel":
        """The same model with other values, shaped as before, of some traced arguments."""
        arguments = self.arguments.updated(values)
        source = replace(self.source, values=arguments.values, weights=weights)
        return replace(self, source=source, arguments=arguments, data=_on_device(source, arguments))

    def with_state(self, state: Any) -> "BoundModel":
        """The same model with this among `data.states`, in place of any of its type."""
        others = [each for each in self.data.states if type(each) is not type(state)]
        with precision(self.dtype):
            return replace(self, data=replace(self.data, states=(*others, jax.device_put(state))))

    def aimed_at(self, target: str | None) -> "BoundModel":
        """The same model with another observed site to predict, if one is named."""
        is_same = target is None or (target,) == self.structure.targets
        return self if is_same else self.derived(_aimed_at, target)

    def __reduce__(self) -> tuple[Any, ...]:
        return bind, (self.source,)


def bind(source: Source) -> BoundModel:
    """Learn all that tracing the model can tell. Nothing is computed; `validate` does that."""
    try:
        return _bind(source)
    except MixedPrecision:
        if source.dtype is not None:
            raise
    bound = _bind(replace(source, dtype="float32"))
    note = "The model names types of 32 bits, so it was fitted in float32, as NumPyro would."
    treatment = replace(bound.treatment, reason=f"{bound.treatment.reason} {note}".strip())
    return replace(bound, treatment=treatment)


def _bind(source: Source) -> BoundModel:
    source = with_codes(source)
    model, dtype = source.function, np.dtype(source.dtype or "float64")
    values = {name: as_numbers(value) for name, value in source.values.items()}
    notice_changes(model, {n: v for n, v in values.items() if not is_numbers(v)})
    buffers = buffers_of(model, values) if source.buffers is None else source.buffers
    arguments, layout = trace_arguments(
        model, source.values, values, dtype, mode=source.mode, carried=tuple(source.carried)
    )
    arguments = replace(arguments, buffers=buffers)
    structure = analyse(model, arguments, layout, dtype)
    arguments, structure = with_gaps(model, arguments, structure, dtype)
    require_plates(source, structure)
    treatment = choose_treatment(model, structure, source.network)
    if (
        source.dtype is None
        and treatment.train_stochastically
        and is_single_precision(model, structure)
    ):
        return bind(replace(source, dtype="float32"))
    structure = targets.with_target(structure, source, arguments)
    weights = None if source.weights is None else targets.read_weights(source.weights, structure)
    source = replace(source, values=arguments.values, weights=weights, dtype=dtype.name)
    data = _on_device(source, arguments)
    coordinates, code = Coordinates(structure.layout), untraced_code(model, arguments)
    return BoundModel(source, arguments, structure, treatment, coordinates, data, code)


def untraced_code(model: Model, arguments: Arguments) -> str:
    """A digest of the code and its globals, if NumPy reads arrays: no trace shows how."""
    return (
        digest(model).text
        if any(map(np.ndim, filter(_is_data, arguments.static.values.values())))
        else ""
    )


def _is_data(value: Any) -> bool:
    return is_numbers(value) or is_frame(value)


def _on_device(source: Source, arguments: Arguments) -> Batch:
    with precision(np.dtype(source.dtype)):
        return jax.device_put(Batch(arguments, source.weights))


def _in_precision(bound: BoundModel, dtype: str) -> BoundModel:
    try:
        twin = bind(replace(bound.source, dtype=dtype))
    except MixedPrecision:
        return bound
    data = replace(twin.data, states=bound.data.states)
    return replace(twin, coordinates=bound.coordinates, data=data)


def _aimed_at(bound: BoundModel, target: str) -> BoundModel:
    source = replace(bound.source, target=target)
    structure = targets.with_target(bound.structure, source, bound.arguments)
    if source.weights is not None and structure.row_sites != bound.structure.row_sites:
        raise DataError(
            f"The fit's weights are for other rows than those of {target!r}. Fit again with "
            f"target={target!r}."
        )
    return replace(bound, source=source, structure=structure)


def _value_and_grad(bound: BoundModel, position: jax.Array, data: Batch) -> tuple[Any, Any]:
    def density(position: jax.Array) -> jax.Array:
        sites = bound.sites(position, data)
        # A distribution that skips validation would give another class's probability.
        valid = [
            s.in_support.all() for s in sites.values() if s.role == "observed" and not s.scanned
        ]
        return sum(bound.add_up(sites)) + jnp.where(jnp.array(valid, bool).all(), 0.0, -jnp.inf)

    return jax.value_and_grad(density)(position)


def as_written(bound: BoundModel) -> BoundModel:
    """The model with its layers as the user set them, and nothing carried."""
    return bind(replace(bound.source, mode=None, carried=()))


def layer_names(bound: BoundModel, kind: str, *, training_only: bool = True) -> str:
    """The layers of a kind, for a message; empty if there are none."""
    layers = [each for each in bound.structure.layers if each.kind == kind]
    return ", ".join(repr(each.name) for each in layers if each.trains or not training_only)


def carried_mask(bound: BoundModel, *kinds: str) -> np.ndarray:
    """(size,) true on the carried coordinates whose tags start with one of `kinds`."""
    mask = np.zeros(bound.size, bool)
    for block in (bound.layout[site_of(t)] for t in bound.source.carried if t.startswith(kinds)):
        mask[block.start : block.stop] = True
    return mask
