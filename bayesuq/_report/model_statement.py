"""A model's priors, likelihood and factors, in sentences for a paper."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import lazy_property

from bayesuq._checking.row_likelihoods import target_outcomes
from bayesuq._families.censoring import bounds_of, is_censored, is_missing
from bayesuq._families.wrappers import core
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch
from bayesuq._report.findings import listed

_MAX_PRIORS = 12
_MAX_VALUES = 4


def model_sentences(bound: BoundModel, position: np.ndarray) -> Iterator[str]:
    sites, target = bound.structure.sites, bound.structure.target
    priors = tuple(bound.layout)[:_MAX_PRIORS]
    observed = tuple(name for name, site in sites.items() if site.role == "observed")
    parents = [name for name in bound.layout if any(name in sites[n].parents for n in priors)]
    positions = _moving_each(bound, position, parents)
    trees, values = at_positions(
        bound, _distributions, positions, names=priors + observed, parents=tuple(parents)
    )
    stated = [
        f"{name} ~ {_call(trees[name], lambda each: _parameter(each, parents, values))}"
        for name in priors
    ]
    more = len(bound.layout) - len(priors)
    yield f"The priors are {listed(stated + [f'those of {more} more sites'] * (more > 0))}."
    if target is not None:
        yield _likelihood(bound, position, _call(trees[target]))
    if others := [f"{name} ({_call(trees[name])})" for name in observed if name != target]:
        yield f"The model {'also ' * (target is not None)}observes {listed(others)}."
    if factors := [
        n for n, site in sites.items() if (site.role, site.family) == ("factor", "Unit")
    ]:
        yield f"The log density also has the factor{'s' * (len(factors) > 1)} {listed(factors)}."
    if bound.source.weights is not None:
        yield "Each row's log likelihood is weighted."


def _likelihood(bound: BoundModel, position: np.ndarray, family: str) -> str:
    if bound.source.placeholders:
        return f"The likelihood is {family}."
    y = target_outcomes(bound, position[None])[0]
    lower, upper = bounds_of(y)
    sides = np.select([np.isposinf(upper), np.isneginf(lower)], ["right", "left"], "interval")
    counts = zip(*np.unique(sides[is_censored(y)], return_counts=True), strict=True)
    censored = [f"{count:,} {side}-censored" for side, count in counts]
    scored = int((~is_missing(y)).reshape(len(y), -1).any(axis=1).sum())
    rows = f"{scored:,} of " * (scored < len(y)) + f"{len(y):,} rows"
    ending = f", with {listed(censored)} values" if censored else ""
    return f"The likelihood for {rows} is {family}{ending}."


def _moving_each(bound: BoundModel, position: np.ndarray, parents: list[str]) -> np.ndarray:
    """(1 + 2 * parents, size): the position, and then with each parent moved up and down."""
    steps = np.zeros((len(parents), 2, bound.size))
    for step, name in zip(steps, parents, strict=True):
        block = bound.layout[name]
        # Uneven steps, since a sum or a softmax could hide even ones.
        step[:, block.start : block.stop] = np.linspace(1, 2, block.stop - block.start)
        step[1] *= -1
    return np.vstack([position, position + steps.reshape(-1, bound.size)])


def _distributions(
    bound: BoundModel, position: Any, data: Batch, *, names: tuple, parents: tuple
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The named sites' distributions as trees, with the priors' parameters; the parents' values."""
    sites, trees = bound.sites(position, data), {}
    for name in names:
        site = sites[name]
        if site.role != "latent":
            own = site.distribution if site.scanned else site.outcome[0]
            trees[name] = jax.tree.map(lambda _: None, _tree(own))
        else:
            trees[name] = (
                {"ImproperUniform": {}} if site.mask is False else _tree(site.distribution)
            )
    return trees, {name: sites[name].value for name in parents}


def _tree(part: Any) -> Any:
    """`{class: {argument: numbers, a tree or a list}}`, or `None` for what cannot be shown."""
    if isinstance(part, list | tuple):
        return [_tree(each) for each in part if isinstance(each, Distribution | Transform)] or None
    if not isinstance(part, Distribution | Transform):
        is_number = isinstance(part, int | float | np.number | np.ndarray | jax.Array)
        return jnp.asarray(part, float) if is_number and not isinstance(part, bool) else None
    kind, arguments = type(part := core(part)), OrderedDict()
    for name, argument in inspect.signature(kind).parameters.items():
        # Such an argument is another way to give one that is stored.
        if argument.default is None and isinstance(vars(kind).get(name), lazy_property):
            continue
        found = _tree(getattr(part, {"base_distribution": "base_dist"}.get(name, name), None))
        if found is not None:
            arguments[name] = found
    name = kind.__name__.removesuffix("Distribution").removesuffix("Probs").removesuffix("Logits")
    return {"Truncated" if name.endswith("Truncated") else name: arguments}


def _call(tree: Any, parameter: Callable[[np.ndarray], str] | None = None) -> str:
    """A tree as it would be written; without `parameter`, only its classes."""
    if isinstance(tree, list):
        return ", ".join(_call(each, parameter) for each in tree)
    ((kind, arguments),) = tree.items()
    parts = []
    for name, value in arguments.items():
        if isinstance(value, list | Mapping):
            parts.append(_call(value, parameter))
        elif parameter:
            parts.append(f"{name}={parameter(value)}")
    return f"{kind}({', '.join(parts)})" if parts else kind


def _parameter(found: np.ndarray, parents: list[str], values: Mapping[str, np.ndarray]) -> str:
    """A parameter, from its values at the positions of `_moving_each`."""
    moved = [
        name
        for index, name in enumerate(parents)
        if (found[1 + 2 * index : 3 + 2 * index] != found[0]).any()
    ]
    if len(moved) == 1:
        pairs = zip(found, values[moved[0]], strict=True)
        if all(np.array_equal(np.unique(mine), np.unique(theirs)) for mine, theirs in pairs):
            return moved[0]
    if moved:
        return f"f({', '.join(moved)})"
    fixed = found[0]
    if fixed.size and (fixed == fixed.flat[0]).all():
        return f"{fixed.flat[0]:g}"
    if fixed.size <= _MAX_VALUES:
        return np.array2string(fixed, separator=", ", formatter={"all": "{:g}".format})
    return f"{' by '.join(map(str, fixed.shape))} values from {fixed.min():g} to {fixed.max():g}"
