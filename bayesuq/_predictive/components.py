"""Run the model on blocks of draws and chunks of rows, which bounds memory and compilation."""

import math
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.few_rows import is_costly
from bayesuq._errors import InferenceError, UnsupportedModelError
from bayesuq._families.arrays import FlatDistribution, flatten
from bayesuq._families.linearisation import free_parameters
from bayesuq._families.tails import bounds
from bayesuq._families.wrappers import core
from bayesuq._jaxpr.origins import names
from bayesuq._model.bound import BoundModel
from bayesuq._predictive import properties
from bayesuq._queries.query import Query
from bayesuq._queries.window import Window
from bayesuq._runtime.blocks import padded_indices
from bayesuq._runtime.programs import Program
from bayesuq._seeds import split_key

_BLOCK = 128
_COSTLY_BLOCK = 32
_PATH_BLOCK = 2048
# Each joint draw of a process factorises a matrix of the new and the training points.
_MAX_JOINT_ROWS = 4096
_CHUNK_ELEMENTS = 2**22
# A chunk's samples fill memory too, however few the draws behind them.
_SAMPLES_PER_ROW = 1024
# The least number of components that integrate over per-row latents, and over new groups.
_ROW_LATENT_COMPONENTS = 2**14
_NEW_MEMBER_COMPONENTS = 2**11

Repeats = namedtuple("Repeats", ["variants", "replicates"])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class NumberBlock:
    """A block of distributions over numbers, each of this `shape`, (padded rows, ...).

    Nothing is broadcast, since writing arrays of components by rows costs more than the model does.
    """

    distribution: FlatDistribution
    bounds: tuple[Any, Any]
    shape: tuple[int, ...] = field(metadata={"static": True})
    discrete: bool = field(metadata={"static": True})
    fixed_bounds: tuple[bool, ...] = field(metadata={"static": True})


@dataclass(frozen=True, eq=False)
class DrawBlock:
    """Some components on some rows: `NumberBlock`, or the log probabilities of labels.

    `paths` holds a joint outcome of the rows for each component, if they depend on each other's.
    """

    content: Any
    count: int
    rows: int
    paths: Any = None

    def trim(self, array: Any) -> np.ndarray:
        """One of the block's arrays, without its padding, in double precision."""
        return np.asarray(array)[: self.count, : self.rows].astype(float, copy=False)


@dataclass(frozen=True, eq=False)
class Components:
    """The equally weighted components of a predictive mixture.

    Each draw appears `variants` times, with other new groups. Each variant appears `replicates`
    times, with other per-row latents. Spread among variants is epistemic, within them aleatoric.
    `anchors` are (anchors, size), or (size,) if all components are linearised alike.
    `inputs` tell these rows from others, whose sampling noise must not be theirs; and
    `new_labels` tell their new groups from others. `joint_program` takes all rows at once.
    """

    program: Program
    rows: Query
    positions: np.ndarray
    anchors: np.ndarray | None
    anchor_index: np.ndarray
    key: np.ndarray
    block_size: int
    chunk_size: int
    inputs: Mapping[str, Any]
    new_labels: tuple[str, ...] = ()
    joint_program: Program | None = None

    def jointly(self) -> "Components":
        """With all rows in one chunk, if chunks that depend on each other would be drawn apart."""
        count = self.rows.num_rows
        if self.rows.dependence != "blocks" or count <= self.chunk_size:
            return self
        if self.joint_program is None:
            raise UnsupportedModelError(
                f"A Gaussian process can be drawn at up to {_MAX_JOINT_ROWS:,} new points at once, "
                f"and these are {count:,}. Each point's own mean, std and quantiles still work. "
                "For joint draws, predict fewer points or use numpyro.contrib.hsgp."
            )
        return replace(self, program=self.joint_program, chunk_size=count)

    @property
    def repeats(self) -> Repeats:
        return _repeats(self.rows, len(self.positions))

    @property
    def count(self) -> int:
        return len(self.positions) * math.prod(self.repeats)

    def subset(self, draws: np.ndarray) -> "Components":
        return replace(self, positions=self.positions[draws], anchor_index=self.anchor_index[draws])

    def on_rows(self, indices: np.ndarray) -> "Components":
        return replace(self, rows=self.rows.select(indices))

    def chunks(self) -> Iterator[slice]:
        for start in range(0, self.rows.num_rows, self.chunk_size):
            yield slice(start, min(start + self.chunk_size, self.rows.num_rows))

    def blocks(self, chunk: slice) -> Iterator[DrawBlock]:
        """Every component, in order, on a chunk of rows."""
        variant = np.arange(self.count) // self.repeats.replicates
        member_keys, row_keys = self._keys
        return self._run(chunk, variant // self.repeats.variants, member_keys[variant], row_keys)

    def fresh_blocks(
        self, chunk: slice, draws: np.ndarray, keys: np.ndarray
    ) -> Iterator[DrawBlock]:
        """These draws, with new groups drawn from one key, and per-row latents from another."""
        return self._run(chunk, draws, *(split_key(key, len(draws)) for key in keys))

    @cached_property
    def _keys(self) -> list[np.ndarray]:
        return [split_key(part, self.count) for part in split_key(self.key, 2)]

    def _run(
        self, chunk: slice, draws: np.ndarray, member_keys: np.ndarray, row_keys: np.ndarray
    ) -> Iterator[DrawBlock]:
        arguments = self.rows.chunk(chunk.start, self.chunk_size)
        row_keys = row_keys ^ np.uint32(0 if self.rows.dependence == "path" else chunk.start)
        for first in range(0, len(draws), self.block_size):
            index = padded_indices(first, self.block_size, len(draws))
            chosen = draws[index]
            anchors = self.anchors
            if anchors is not None and anchors.ndim == 2:
                anchors = anchors[self.anchor_index[chosen]]
            inputs = (self.positions[chosen], anchors, member_keys[index], row_keys[index])
            content, first_faults, paths = self.program(inputs, arguments)
            count = min(self.block_size, len(draws) - first)
            block = DrawBlock(content, count, chunk.stop - chunk.start, paths)
            for name, found in first_faults.items():
                faults = np.asarray(found)
                if (faults < block.rows).any():
                    draw = np.argmax(faults < block.rows)
                    row = faults[draw]
                    raise InferenceError(
                        f"Cannot predict row {chunk.start + row}: {name} is NaN or out of range "
                        f"in draw {chosen[draw]}. Check the fit's diagnostics and that row's "
                        "inputs, and make the model keep that parameter valid for any input."
                    )
            yield block


def build_components(
    bound: BoundModel,
    rows: Query,
    positions: np.ndarray,
    key: np.ndarray,
    anchors: np.ndarray | None,
    anchor_index: np.ndarray | None,
) -> Components:
    """Compile the model for these rows now, so that editing it later changes nothing."""
    if rows.has_paths and anchors is not None:
        raise UnsupportedModelError(
            "A linearised fit cannot draw rows that depend on each other's outcomes. Fit with "
            "network=False, or with a sampler."
        )
    positions = np.asarray(positions, bound.dtype)
    anchors = None if anchors is None else np.asarray(anchors, bound.dtype)
    count = len(positions) * math.prod(_repeats(rows, len(positions)))
    # Few shapes, so that methods and test sets share programs; only large jobs get their own.
    block, chunk = _BLOCK, 32 if rows.num_rows <= 32 else 256
    if rows.num_rows > 2**13:
        block, chunk = (_BLOCK, 1024) if count > 16 else (_power_of_two(count), 8192)
    if rows.dependence == "path" and rows.has_row_latents and rows.num_rows <= 32:
        # A short forecast has many paths of few rows, so each call would be mostly overhead.
        block, chunk = _PATH_BLOCK, 8 if rows.num_rows <= 8 else 32
    if rows.path_steps > chunk:  # Every chunk draws the whole path.
        chunk = _power_of_two(rows.path_steps)
    if is_costly(bound) and count == len(positions):
        # Padding would cost more than compiling does.
        block, chunk = math.ceil(count / math.ceil(count / _COSTLY_BLOCK)), min(chunk, 256)
    while (
        chunk > 4 and chunk * max(count, _SAMPLES_PER_ROW) * math.prod(rows.shape) > _CHUNK_ELEMENTS
    ):
        chunk //= 2
    stacked = np.zeros((block, bound.size), bound.dtype)
    keys = np.zeros((block, 2), np.uint32)
    is_random = rows.has_row_latents or rows.has_new_members
    if anchors is not None and len(anchors) == 1 and not is_random:
        anchors = anchors[0]
    inputs = (
        stacked,
        stacked if anchors is not None and anchors.ndim == 2 else anchors,
        keys,
        keys,
    )
    function = _paths if rows.has_paths else _distributions
    program, joint = bound.compile(function, inputs, rows.chunk(0, chunk)), None
    if rows.dependence == "blocks" and chunk < rows.num_rows <= _MAX_JOINT_ROWS:
        joint = bound.compile(function, inputs, rows.chunk(0, rows.num_rows))
    index = np.zeros(len(positions), int) if anchor_index is None else np.ravel(anchor_index)
    read = _inputs(bound, rows)
    return Components(program, rows, positions, anchors, index, key, block, chunk, read, (), joint)


def _inputs(bound: BoundModel, rows: Query) -> dict[str, Any]:
    """The arguments that the prediction reads, which leaves out the target."""
    structure, arguments = bound.structure, rows.arguments
    sites = [structure.sites[n] for t in structure.targets for n in (t, *structure.ancestors(t))]
    read = {name for site in sites for name in names(site.distribution_from, "argument")}
    read |= arguments.static.values.keys() - structure.observed_arguments(structure.sites)
    return {name: value for name, value in sorted(arguments.values.items()) if name in read}


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def _repeats(rows: Query, draws: int) -> Repeats:
    variants = math.ceil(_NEW_MEMBER_COMPONENTS / draws) if rows.has_new_members else 1
    if not rows.has_row_latents:
        return Repeats(variants, 1)
    # A power of two, so that a variant's replicates fill whole blocks or share one.
    replicates = max(8, _power_of_two(_ROW_LATENT_COMPONENTS / (draws * variants)))
    # A path's cost grows with the square of its steps, so long ones are few enough to be kept.
    while replicates > 2 and draws * variants * replicates * rows.path_steps > _CHUNK_ELEMENTS:
        replicates //= 2
    return Repeats(variants, replicates)


def _distributions(bound: BoundModel, inputs: Any, window: Window) -> Any:
    def model(anchor: Any, member_key: Any, row_key: Any) -> Callable[[jax.Array], Any]:
        def target(position: jax.Array) -> Any:
            return window.site(bound, position, member_key, row_key).outcome[0]

        if anchor is None:
            return target
        free, change = jax.linearize(lambda position: free_parameters(target(position))[0], anchor)
        _, rebuild = free_parameters(target(anchor))
        return lambda position: rebuild(jax.tree.map(jnp.add, free, change(position - anchor)))

    positions, anchors, member_keys, row_keys = inputs
    if np.ndim(anchors) == 1:  # The network then runs once, not once for each draw.
        shared = model(anchors, member_keys[0], row_keys[0])
        return jax.lax.map(lambda position: (*_describe(shared(position)), None), positions)
    return jax.lax.map(lambda each: (*_describe(model(*each[1:])(each[0])), None), inputs)


def _paths(bound: BoundModel, inputs: Any, window: Window) -> Any:
    def path(each: Any) -> Any:
        site = window.site(bound, each[0], *each[2:])
        return *_describe(site.outcome[0]), site.value

    # A recursion over single numbers is slow, unless many run side by side.
    return jax.lax.map(path, inputs, batch_size=getattr(window.conditional, "paths_at_once", None))


def _describe(distribution: Any) -> tuple[Any, dict[str, jax.Array]]:
    shape = distribution.shape()
    classes = properties.count_classes(distribution)
    if classes is not None:
        log_probs = properties.class_log_probs(distribution, classes)
        complete = jnp.abs(jnp.exp(log_probs).sum(axis=-1) - 1) < 1e-3
        name = "the sum of the class probabilities"
        return log_probs, {name: properties.first_fault(complete, shape[0])}
    low, high = bounds(distribution)
    numbers = NumberBlock(
        flatten(distribution),
        (jnp.array(low, ndmin=len(shape)), jnp.array(high, ndmin=len(shape))),
        tuple(shape),
        bool(core(distribution).support.is_discrete),
        tuple(not isinstance(bound, jax.core.Tracer) for bound in (low, high)),
    )
    return numbers, properties.first_faults(distribution, numbers.distribution.arrays)
