"""Compile once: a bounded cache of executables, and what each of them cost."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpyro
from jax.extend.core import jaxpr_as_fun, subjaxprs

from bayesuq._errors import UnsupportedModelError
from bayesuq._runtime import stored_programs
from bayesuq._runtime.compile_clock import Charge, CompileClock
from bayesuq._runtime.convolutions import has_convolution, with_fast_convolutions
from bayesuq._runtime.threads import is_vectorising, thread_map

_MAX_PROGRAMS = 256
_programs: OrderedDict[Hashable, "Program"] = OrderedDict()
# NumPyro keeps one handler stack for the whole process.
_trace_lock = threading.RLock()
# Part of the key of JAX's own caches of traced functions, within `tracing`.
_trace_context, _generation = jax.make_user_context(), 0
_clock = CompileClock()
_reuses: ContextVar[tuple["Reuse", ...]] = ContextVar("reuses", default=())


def precision(dtype: np.dtype) -> Any:
    """A context in which JAX's default float is `dtype`, on this thread only."""
    return jax.enable_x64(dtype == np.float64)


@contextmanager
def tracing(dtype: np.dtype) -> Iterator[None]:
    """The only context in which a model may run."""
    # A GPU would round float32 products to 10 bits, which is too coarse for a sampler's energy.
    products = jax.default_matmul_precision("highest") if is_vectorising() else nullcontext()
    # Without validation NumPyro gives a finite density to values outside a support.
    validation = numpyro.validation_enabled(True)
    context = _trace_context(_generation)
    with _trace_lock, precision(dtype), products, validation, context, _loops_with_carries():
        yield


@contextmanager
def _loops_with_carries() -> Iterator[None]:
    """JAX's upgrade switch for `scan` hides a loop's carry in mutable arrays, so it is held off.

    JAX has no public way to do so for one thread, and other threads' loops compute the same.
    """
    if not getattr(jax.config, "jax_scan3", False):
        yield
        return
    jax.config.update("jax_scan3", False)
    try:
        yield
    finally:
        jax.config.update("jax_scan3", True)


def forget_traces() -> None:
    """Have `jit`, `scan` and the like trace their functions again, since what they read changed."""
    global _generation
    _generation += 1


class Shared:
    """An argument that is the same for all chains and members, and so is not vectorised over."""


class Program:
    """Compiled code that any thread may call, with NumPy or JAX arrays.

    It compiles in the background, and its first call waits for that.

    Attributes:
        outputs: The structure of what it returns.
        charge: The time of tracing and compiling it.
        saved: The time that reading it from disk saved.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: tuple[Any, ...],
        dtype: np.dtype,
        options: dict[str, Any],
    ) -> None:
        """Trace `function`, within `tracing`. Nothing of it is kept, since it holds data."""
        self._dtype = dtype
        self.charge, self.saved = Charge(), Charge()
        with _clock.running(self.charge):
            # A fresh function object keeps JAX's own trace cache from serving an edited model.
            traced = _traced(lambda *arguments: function(*arguments), examples)
            if not is_vectorising() and has_convolution(traced.jaxpr.jaxpr):
                traced = _with_fast_convolutions(traced, examples)
            self._lowered = traced.lower()
        self.outputs = self._lowered.out_tree
        has_callbacks = _calls_python(traced.jaxpr.jaxpr)
        self._calls_python = dtype == np.float64 and has_callbacks
        # A callback is an address in this process, and a default device is not in the text.
        is_portable = not has_callbacks and jax.config.jax_default_device is None
        entry = stored_programs.entry_of(self._lowered, options) if is_portable else None
        self._executable: Future = Future()
        self._vectorised = _vectorise(traced.jaxpr, examples) if is_vectorising() else None
        # On a thread of its own, Ctrl-C cannot leave a program in the cache half made.
        compiler = ThreadPoolExecutor(1)
        compiler.submit(self._compile, options, entry)
        compiler.shutdown(wait=False)

    def __call__(self, *arguments: Any) -> Any:
        with precision(self._dtype):
            if self._calls_python:
                return _call_with_callbacks(self._executable.result(), arguments)
            return self._executable.result()(*arguments)

    def numpy(self, *arguments: Any) -> Any:
        """Call, and return NumPy arrays."""
        # `jax.device_get` takes longer than a small program does.
        return jax.tree.map(np.asarray, self(*arguments))

    def map(self, *arguments: Any, brief: bool = False) -> Any:
        """One call for each chain or member: on threads on a CPU, and as one `vmap` on a GPU.

        Every array leads with an axis of members, in the results and in all arguments that are not
        `Shared`. On a GPU the results stay on the device, and each new count of members compiles.
        `brief` calls, of a millisecond or so, are quicker one after another than on threads.
        """
        if self._vectorised:
            with precision(self._dtype):
                return self.outputs.unflatten(self._vectorised(*jax.tree.leaves(arguments)))

        def call(index: int) -> Any:
            own = partial(jax.tree.map, itemgetter(index))
            return self.numpy(
                *(value if isinstance(value, Shared) else own(value) for value in arguments)
            )

        stacked = [value for value in arguments if not isinstance(value, Shared)]
        members = range(len(jax.tree.leaves(stacked)[0]))
        return stack([*map(call, members)] if brief else thread_map(call, members))

    def place(self, arguments: Any) -> Any:
        """Arguments for many calls of `map`, sent to the device once. Threads slice NumPy's."""
        with precision(self._dtype):
            return jax.device_put(arguments) if self._vectorised else arguments

    def _compile(self, options: dict[str, Any], entry: Path | None) -> None:
        try:
            before = replace(self.charge)
            with _clock.running(self.charge), precision(self._dtype):
                stored = entry and stored_programs.load(entry, self._lowered)
                executable = stored[0] if stored else self._lowered.compile(options)
            self.saved = stored[1].less(self.charge.less(before)) if stored else self.saved
            self._executable.set_result(executable)
            if entry and not stored:
                stored_programs.save(entry, executable, self.charge.less(before))
        except Exception as error:
            self._executable.set_exception(error)
        del self._lowered


def _traced(function: Callable[..., Any], examples: tuple[Any, ...]) -> Any:
    # Two programs that drop different arguments could have one text, and so one file on disk.
    return jax.jit(function, keep_unused=True).trace(*examples)


def _with_fast_convolutions(traced: Any, examples: tuple[Any, ...]) -> Any:
    run, results = jaxpr_as_fun(with_fast_convolutions(traced.jaxpr)), traced.out_tree
    return _traced(lambda *inputs: results.unflatten(run(*jax.tree.leaves(inputs))), examples)


def _calls_python(jaxpr: Any) -> bool:
    own = any(equation.primitive.name.endswith("_callback") for equation in jaxpr.eqns)
    return own or any(map(_calls_python, subjaxprs(jaxpr)))


def _call_with_callbacks(executable: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return jax.block_until_ready(executable(*arguments))
    except jax.errors.JaxRuntimeError as error:
        if "Expected: float64, Actual: float32" not in str(error):
            raise
        raise UnsupportedModelError(
            "A callback in the model gave float32 where float64 is due. On large data JAX runs "
            "callbacks on its own threads, which follow the process's precision. Call "
            "numpyro.enable_x64() before fitting, or fit with dtype='float32'."
        ) from error


def stack(trees: Sequence[Any]) -> Any:
    """Pytrees of one structure as one, whose NumPy arrays lead with an axis of them."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _vectorise(jaxpr: Any, examples: tuple[Any, ...]) -> Callable[..., Any]:
    """The traced program over members, of flat arguments. It runs no model, so needs no lock."""
    axes = [
        None if isinstance(example, Shared) else 0
        for example in examples
        for _ in jax.tree.leaves(example)
    ]
    return jax.jit(jax.vmap(jaxpr_as_fun(jaxpr), in_axes=tuple(axes)))


@dataclass
class Reuse:
    """The programs that a block of code used, and whether each had been compiled before it."""

    found_ready: dict[Program, bool] = field(default_factory=dict)
    made: list[Program] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """How much longer the block would have taken, had it compiled everything itself."""
        return sum(charge.seconds for charge in self._spared)

    @property
    def cpu_seconds(self) -> float:
        return sum(charge.cpu_seconds for charge in self._spared)

    @property
    def _spared(self) -> list[Charge]:
        ready = [program for program, was_ready in self.found_ready.items() if was_ready]
        return [each.charge for each in ready] + [each.saved for each in ready + self.made]


@contextmanager
def reused_compilation() -> Iterator[Reuse]:
    """Count the compilation that this thread is spared, so that fits can be timed fairly."""
    reuse = Reuse()
    token = _reuses.set((*_reuses.get(), reuse))
    try:
        yield reuse
    finally:
        _reuses.reset(token)


def compile_cached(
    key: Hashable,
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    dtype: np.dtype,
    *,
    quick: bool = False,
    short_sums: bool = False,
) -> Program:
    """Compile `function` for arguments shaped like `examples`, unless `key` has been already.

    `key` must determine the function's behaviour. `quick` skips the optimisation of machine code,
    which is a good trade for code that runs a few times. `short_sums` adds numbers up in one stage
    and optimises less, which compiles a third faster, and is as good for a few thousand
    numbers in float64.
    """
    with tracing(dtype):
        leaves, structure = jax.tree.flatten(examples)
        types = tuple((np.shape(leaf), jax.dtypes.result_type(leaf)) for leaf in leaves)
        full_key = (key, structure, types, dtype, quick, short_sums, is_vectorising())
        is_ready = full_key in _programs
        if not is_ready:
            _programs[full_key] = Program(function, examples, dtype, _options(quick, short_sums))
        _programs.move_to_end(full_key)
        program = _programs[full_key]
        if len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
    for reuse in _reuses.get():
        reuse.found_ready.setdefault(program, is_ready)
        reuse.made += [] if is_ready else [program]
    return program


def _options(quick: bool, short_sums: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": 0} if quick else {}
    if short_sums and not is_vectorising():
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
        options.setdefault("xla_backend_optimization_level", 1)
    return options
