"""Layers that behave one way in training and another in prediction: dropout and BatchNorm."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpyro

# `None` runs the model as it is written. "dropout" predicts with dropout left on.
Mode = Literal["train", "predict", "dropout"] | None


class Layer(NamedTuple):
    """A layer, and whether the model has it in training mode, or would put it there to train."""

    name: str
    kind: Literal["dropout", "normalisation"]
    trains: bool


@dataclass
class Run:
    """One run of a model: the mode that it is asked for, and the layers that it has shown."""

    mode: Mode = None
    layers: dict[str, Layer] = field(default_factory=dict)


current_run: ContextVar[Run | None] = ContextVar("run", default=None)


@contextmanager
def running(run: Run) -> Iterator[None]:
    """A context in which Flax Linen's layers follow the run's mode, whatever flags they get.

    NNX and Equinox offer no such hook, so their layers follow it only inside `Network`.
    """
    linen = sys.modules.get("flax.linen")
    token = current_run.set(run)
    try:
        with nullcontext() if linen is None else linen.intercept_methods(_switch):
            yield
    finally:
        current_run.reset(token)


def _switch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    linen, module, run = sys.modules["flax.linen"], context.module, current_run.get()
    is_dropout = isinstance(module, linen.Dropout) and module.rate > 0
    if not (is_dropout or isinstance(module, linen.BatchNorm)) or run is None:
        return call(*args, **kwargs)
    if context.method_name != "__call__" or module.is_initializing():
        return call(*args, **kwargs)
    flag = "deterministic" if is_dropout else "use_running_average"
    written = getattr(module, flag)
    passed = args[1] if len(args) > 1 else kwargs.get(flag)
    name = ".".join(module.path)
    trains = not (written if passed is None else passed)
    run.layers.setdefault(name, Layer(name, "dropout" if is_dropout else "normalisation", trains))
    if run.mode in (None, "train"):
        return call(*args, **kwargs)
    is_on = is_dropout and run.mode == "dropout"
    kwargs = {**kwargs, flag: not is_on, **({"rng": numpyro.prng_key()} if is_on else {})}
    # Flax refuses a flag that is given both to the layer and to its call.
    object.__setattr__(module, flag, None)
    try:
        return call(*args[:1], **kwargs)
    finally:
        object.__setattr__(module, flag, written)
