"""What a model holds without a prior: `numpyro.param`, running statistics and random keys.

A method that trains gives each such value a place in the position, as a *carried* site with a flat
density. So every draw has its own statistics and dropout mask, in predictions and in files.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.extend.random import define_prng_impl
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from bayesuq._jaxpr.tags import tagged
from bayesuq._model.arguments import Arguments, Model

PARAM_TAG = "param:"
STATE_TAG = "state:"
KEY_TAG = "prng_key"
SEED_SITE = "dropout_seed"


class Carried(dist.Distribution):
    """A flat density, whose every sample is the value that the model starts from."""

    pytree_data_fields = ("initial", "_region")

    def __init__(self, initial: Any, support: Any = constraints.real) -> None:
        self.initial = jnp.asarray(initial, float)
        spare = self.initial.ndim - support.event_dim
        self._region = constraints.independent(support, spare) if spare else support
        super().__init__((), self.initial.shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._region

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return jnp.broadcast_to(self.initial, (*sample_shape, *self.event_shape))

    def log_prob(self, value: Any) -> Any:
        return jnp.zeros(jnp.shape(value)[: jnp.ndim(value) - self.event_dim])


def site_of(tag: str) -> str:
    """The name of the site that carries a tagged value."""
    return SEED_SITE if tag == KEY_TAG else tag.partition(":")[2]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _leaf_name(owner: str, path: Any) -> str:
    inner = jax.tree_util.keystr(path, simple=True, separator=".")
    return "/".join(filter(None, (owner.removesuffix("$params").removesuffix("$state"), inner)))


def _words(name: str) -> tuple[str, ...]:
    """NumPyro writes a module's `layers.0.weight` as `layers[0].weight` for Equinox."""
    return tuple(re.findall(r"\w+", name))


@cache
def _constant_generator() -> Any:
    """Random numbers that are all the same, so that no row's noise depends on where it stands."""
    return define_prng_impl(
        key_shape=(2,),
        seed=lambda seed: jnp.zeros(2, jnp.uint32),
        split=lambda key, shape: jnp.broadcast_to(key, (*shape, 2)),
        fold_in=lambda key, data: key,
        random_bits=lambda key, width, shape: jnp.full(shape, 2 ** (width - 4), f"uint{width}"),
        name="constant",
    )


class Unsampled(Messenger):
    """Takes carried values from `latent`, and can tag all others, to see which of them matter.

    Attributes:
        carried: The distribution and the value of each carried site, by name.
    """

    def __init__(
        self, model: Model, arguments: Arguments, latent: Callable[[Any], Any], tag: bool
    ) -> None:
        super().__init__(model)
        self.carried: dict[str, tuple[Carried, Any]] = {}
        self._static, self._latent, self._tag = arguments.static, latent, tag
        self._initial: dict[tuple[str, ...], Any] = {}
        self._states: dict[str, Any] = {}
        self._seed = arguments.seed
        if KEY_TAG in self._static.carried:
            seed = self._carry(SEED_SITE, Carried(0.0)).astype(jnp.uint32)
            self._seed = seed if self._seed is None else self._seed

    def initial(self, site: str) -> Any:
        """The value that a module's own initialiser gave to a site of its weights, or `None`."""
        return self._initial.get(_words(site))

    def updated(self) -> dict[str, Any]:
        """The state as the model left it, by site."""
        return {
            _leaf_name(owner, path): leaf
            for owner, state in self._states.items()
            for path, leaf in jax.tree.leaves_with_path(state)
        }

    def postprocess_message(self, message: dict[str, Any]) -> None:
        kind, value = message["type"], message.get("value")
        if kind == "prng_key" and value is not None:
            message["value"] = self._key(value)
        elif kind in ("param", "mutable") and value is not None:
            new = jax.tree.map_with_path(lambda path, leaf: self._leaf(message, path, leaf), value)
            if isinstance(value, dict) and message["name"].endswith(("$params", "$state")):
                # NumPyro's Flax wrapper goes on with the dict that it passed in.
                value.update(new)
            else:
                message["value"] = new
            if kind == "mutable":
                self._states[message["name"]] = message["value"]

    def _key(self, key: Any) -> Any:
        if self._static.without_noise:
            return jax.random.key(0, impl=_constant_generator())
        key = key if self._seed is None else jax.random.fold_in(key, self._seed)
        return tagged(key, KEY_TAG) if self._tag else key

    def _leaf(self, message: dict[str, Any], path: Any, leaf: Any) -> Any:
        if _is_key(leaf):
            return self._key(leaf)
        name = _leaf_name(message["name"], path)
        tag = (PARAM_TAG if message["type"] == "param" else STATE_TAG) + name
        self._initial[_words(name)] = leaf
        if tag in self._static.carried:
            support = message["kwargs"].get("constraint", constraints.real)
            value = self._carry(name, Carried(leaf, support))
            return value if message["type"] == "param" else value.astype(jnp.result_type(leaf))
        return tagged(jnp.asarray(leaf), tag) if self._tag else leaf

    def _carry(self, name: str, distribution: Carried) -> Any:
        # Not through numpyro.sample, since the plates around a parameter would multiply it.
        if name not in self.carried:
            settings = {"rng_key": jax.random.key(0), "sample_shape": ()}
            message: dict[str, Any] = {
                "type": "sample",
                "name": name,
                "fn": distribution,
                "kwargs": settings,
            }
            message |= {"infer": {}, "cond_indep_stack": [], "value": None, "is_observed": False}
            self.carried[name] = distribution, self._latent(message)
        return self.carried[name][1]
