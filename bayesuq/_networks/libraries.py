"""Modules of Flax Linen, Flax NNX and Equinox, each as a pure function of named arrays."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._errors import DataError
from bayesuq._model.layers import Layer, Mode
from bayesuq._networks.inputs import count_rows

Arrays = dict[str, Any]
# How modules are commonly told that they train: each argument's value in training.
_TRAINING_FLAGS = {
    **dict.fromkeys(("train", "training", "is_training"), True),
    **dict.fromkeys(("deterministic", "inference", "use_running_average"), False),
}
_LONG_RUNNING = 10**6


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named(tree: Any) -> Arrays:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _filled(tree: Any, arrays: Arrays) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(_name(path), leaf), tree)


def _arguments(function: Callable[..., Any], mode: Mode, **others: Any) -> dict[str, Any]:
    """Those of the training flags and of `others` that the function takes."""
    flags = {name: value == (mode == "train") for name, value in _TRAINING_FLAGS.items()}
    taken = inspect.signature(function).parameters
    return {name: value for name, value in (flags | others).items() if name in taken}


class Module(ABC):
    """A library's module.

    Attributes:
        weights: What training changes by gradients, in the order in which the library lists it.
        statistics: What it keeps besides, such as BatchNorm's running means.
        layers: Its dropout and normalisation layers, unless they show only when it runs.
    """

    weights: Arrays
    statistics: Arrays
    layers: tuple[Layer, ...] = ()

    @abstractmethod
    def apply(
        self, weights: Arrays, statistics: Arrays, x: Any, mode: Mode, key: Any
    ) -> tuple[Any, Arrays]:
        """The outputs for a batch of rows, and the statistics after it."""


class _Linen(Module):
    def __init__(self, module: Any, variables: Any) -> None:
        variables = _linen_variables(variables)
        self._module, self._params = module, variables["params"]
        self._others = {name: value for name, value in variables.items() if name != "params"}
        self.weights, self.statistics = named(self._params), named(self._others)

    def apply(
        self, weights: Arrays, statistics: Arrays, x: Any, mode: Mode, key: Any
    ) -> tuple[Any, Arrays]:
        variables = {"params": _filled(self._params, weights), **_filled(self._others, statistics)}
        flags = _arguments(self._module.__call__, mode)
        try:
            output, state = self._module.apply(
                variables, x, rngs={"dropout": key}, mutable=list(self._others), **flags
            )
        except sys.modules["flax.errors"].ScopeCollectionNotFound as error:
            raise DataError(
                "The module needs more variables than were given, such as BatchNorm's statistics. "
                "Pass them all: bq.Network(module, {'params': params, 'batch_stats': batch_stats})."
            ) from error
        return output, named(state) if mode == "train" else statistics


def _linen_variables(given: Any) -> Mapping[str, Any]:
    if hasattr(given, "params"):  # A TrainState, which holds statistics only if it was extended.
        statistics = getattr(given, "batch_stats", None)
        given = {"params": given.params, **({"batch_stats": statistics} if statistics else {})}
        given = given["params"] if "params" in given["params"] else given
    if not isinstance(given, Mapping) or not given:
        raise DataError(
            "A Linen module needs its variables, as module.apply takes them: "
            "bq.Network(module, {'params': params, 'batch_stats': batch_stats})."
        )
    return given if "params" in given else {"params": given}


class _NNX(Module):
    def __init__(self, module: Any, state: Any) -> None:
        nnx = sys.modules["flax.nnx"]
        module = nnx.clone(module)
        if state is not None:
            nnx.update(module, state)
        self._graph, *self._states = nnx.split(module, nnx.Param, nnx.RngState, ...)
        self.weights, self.statistics = (named(nnx.to_pure_dict(self._states[i])) for i in (0, 2))
        self.layers = tuple(
            Layer(".".join(map(str, path)), "dropout" if drops else "normalisation", True)
            for path, layer in nnx.iter_graph(module)
            if (drops := isinstance(layer, nnx.Dropout) and layer.rate > 0)
            or isinstance(layer, nnx.BatchNorm)
        )

    def apply(
        self, weights: Arrays, statistics: Arrays, x: Any, mode: Mode, key: Any
    ) -> tuple[Any, Arrays]:
        nnx = sys.modules["flax.nnx"]
        streams = named(nnx.to_pure_dict(self._states[1]))
        keys = {
            name: jax.random.fold_in(key, number)
            for number, (name, stream) in enumerate(streams.items())
            if name.endswith("key") and not stream.shape
        }
        module = nnx.merge(self._graph, *self._states, copy=True)
        for state, arrays in zip(self._states, (weights, keys, statistics), strict=True):
            nnx.update(module, _filled(nnx.to_pure_dict(state), arrays))
        module.set_attributes(
            deterministic=mode not in ("train", "dropout"),
            use_running_average=mode != "train",
            raise_if_not_found=False,
        )
        output = module(x, **_arguments(module.__call__, mode, rngs=nnx.Rngs(key)))
        return output, named(nnx.to_pure_dict(nnx.split(module, nnx.Param, nnx.RngState, ...)[3]))


class _Equinox(Module):
    def __init__(self, module: Any, state: Any) -> None:
        eqx = sys.modules["equinox"]
        self._module, self._state = module, state
        self._kinds = (eqx.nn.Dropout, eqx.nn.BatchNorm)
        # An index holds the state's first value, which is no weight.
        parts = jax.tree.leaves_with_path(module, lambda part: isinstance(part, eqx.nn.StateIndex))
        self.weights = {_name(path): leaf for path, leaf in parts if eqx.is_inexact_array(leaf)}
        self.statistics = self._named(state)
        found = jax.tree.leaves_with_path(module, lambda part: isinstance(part, self._kinds))
        self.layers = tuple(
            Layer(_name(path), "dropout" if drops else "normalisation", True)
            for path, layer in found
            if (drops := isinstance(layer, eqx.nn.Dropout) and layer.p > 0)
            or isinstance(layer, eqx.nn.BatchNorm)
        )
        norms = [layer for _, layer in found if isinstance(layer, eqx.nn.BatchNorm)]
        self._axis = norms[0].axis_name if norms else None
        if state is None and any(isinstance(leaf, eqx.nn.StateIndex) for _, leaf in parts):
            names = [layer.name for layer in self.layers if layer.kind == "normalisation"]
            raise DataError(
                f"The module keeps state{f' in {names}' if names else ''}. Pass its trained "
                "eqx.nn.State too: bq.Network(module, state)."
            )

    @staticmethod
    def _named(state: Any) -> Arrays:
        return {f"state.{number}": leaf for number, leaf in enumerate(jax.tree.leaves(state))}

    def apply(
        self, weights: Arrays, statistics: Arrays, x: Any, mode: Mode, key: Any
    ) -> tuple[Any, Arrays]:
        eqx = sys.modules["equinox"]
        module = eqx.nn.inference_mode(_filled(self._module, weights), mode != "train")
        flags = _arguments(module.__call__, mode, key=None)
        if mode == "dropout":
            flags.pop("inference", None)
            module = jax.tree.map(
                lambda part: eqx.nn.inference_mode(part, False) if self._drops(part) else part,
                module,
                is_leaf=self._drops,
            )
        state = jax.tree.unflatten(
            jax.tree.structure(self._state), map(statistics.get, self.statistics)
        )

        def one(row: Any, key: Any) -> tuple[Any, Any]:
            own = flags | ({"key": key} if "key" in flags else {})
            return (module(row, **own), None) if state is None else module(row, state, **own)

        batched = jax.vmap(one, out_axes=(0, None), axis_name=self._axis)
        output, after = batched(x, jax.random.split(key, count_rows(x)))
        # BatchNorm counts its updates to correct young averages, but ours end up exact.
        return output, {
            name: jnp.maximum(leaf, _LONG_RUNNING) if leaf.dtype.kind in "iu" else leaf
            for name, leaf in self._named(after).items()
        }

    def _drops(self, part: Any) -> bool:
        return isinstance(part, self._kinds[0])


def read_module(module: Any, variables: Any) -> Module:
    """Whichever library's module this is. A library that is not imported cannot have made it."""
    readers: dict[str, Callable[..., Module]] = {
        "flax.linen": _Linen,
        "flax.nnx": _NNX,
        "equinox": _Equinox,
    }
    for library, reader in readers.items():
        if library in sys.modules and isinstance(module, sys.modules[library].Module):
            found = reader(module, variables)
            for name, array in (found.weights | found.statistics).items():
                if not np.isfinite(np.asarray(array, float)).all():
                    raise DataError(f"The network's {name!r} holds NaN or infinite values.")
            return found
    raise DataError(
        "Network needs a module of Flax (Linen or NNX) or Equinox, such as CNN(); got "
        f"{'the class ' + module.__name__ if isinstance(module, type) else type(module).__name__}."
    )
