"""Permutations of a mixture's components that leave its density unchanged.

Such a posterior is a copy of one shape for each order of the labels. Moving every draw into one
copy loses nothing, and gives each component's parameters a meaning (Stephens 2000). Shapes only
suggest which values belong to the components; the density at the draws decides.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from bayesuq._analysis.findings import listed
from bayesuq._diagnostics.densities import log_densities, scores_at
from bayesuq._methods.optimising.part_peaks import outline
from bayesuq._model.bound import BoundModel
from bayesuq._model.evaluation import at_positions
from bayesuq._model.source import Batch

Values = dict[str, np.ndarray]

_MAX_COMPONENTS, _MAX_CANDIDATES, _MAX_NAMED_APART = 20, 500, 8
_NUM_PROBES, _VALLEY_PROBES, _ALIGNING_ROUNDS = 4, 32, 6
_TERMS_IN_COMPONENT = 10
# In nats.
_LEAST_VALLEY = 1.0
# In sds. Components this far apart come in the same order in every fit.
_CLEAR_GAP = 3.0
_SHARES = ("Beta", "Uniform", "Kumaraswamy")
_LOCATIONS = ("Normal", "MultivariateNormal", "StudentT", "Cauchy", "Laplace")


class Part(NamedTuple):
    """A value that each component has.

    It lies along the `axes` of one site; or each component has a site of its own; or, with one site
    and no axes, it is the first's share `p`, and the second's is `1 - p`.
    """

    sites: tuple[str, ...]
    axes: tuple[int, ...] = ()

    def by_component(self, values: Values) -> np.ndarray:
        """(draws, components, any). Of a matrix between components, the diagonal."""
        own = values[self.sites[0]]
        if len(self.axes) == 2:
            own = np.moveaxis(np.diagonal(own, 0, *self.axes), -1, 1)
        elif self.axes:
            own = np.moveaxis(own, self.axes[0], 1)
        else:
            each = [values[name] for name in self.sites]
            own = np.stack(each if len(each) > 1 else [own, 1 - own], axis=1)
        return own.reshape(*own.shape[:2], -1)

    def permuted(self, values: Values, orders: np.ndarray) -> Values:
        """Its sites, with each draw's components in its row of `orders` (draws, components)."""
        own = values[self.sites[0]]
        if not self.axes:
            moved = np.take_along_axis(self.by_component(values), orders[..., None], axis=1)
            return {name: moved[:, k].reshape(own.shape) for k, name in enumerate(self.sites)}
        for axis in self.axes:
            others = [each for each in range(1, own.ndim) if each != axis]
            own = np.take_along_axis(own, np.expand_dims(orders, others), axis)
        return {self.sites[0]: own}


@dataclass(frozen=True, eq=False)
class LabelSymmetry:
    """The `parts` of `count` components. Positions are (draws, size), in the model's terms."""

    bound: BoundModel
    count: int
    parts: tuple[Part, ...]

    @property
    def note(self) -> str:
        names = listed(tuple(name for part in self.parts for name in part.sites))
        return (
            f"Permuting the {self.count} components in {names} leaves the density unchanged, so "
            "the draws were relabelled to agree on them, and then judged."
        )

    def permuted(self, positions: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """With each draw's components in its row of `orders` (draws, count)."""
        moved = np.flatnonzero((orders != np.arange(self.count)).any(axis=1))
        positions = positions.copy()
        if len(moved):
            values = _values(self.bound, positions[moved])
            positions[moved] = _positions(self.bound, self.swapped(values, orders[moved]))
        return positions

    def swapped(self, values: Values, orders: np.ndarray) -> Values:
        for part in self.parts:
            values = values | part.permuted(values, orders)
        return values

    def orders(self, positions: np.ndarray, num_leading: int | None = None) -> np.ndarray:
        """(draws, count) that bring each draw nearest to the mean of the first `num_leading`."""
        values, leading = _values(self.bound, positions), np.s_[:num_leading]
        each = [part.by_component(values) for part in self.parts]
        features, rows = np.nan_to_num(np.concatenate(each, 2)), np.arange(len(positions))[:, None]
        centres, sds = features[0], features[leading].std(axis=(0, 1))
        orders = np.zeros(features.shape[:2], int)
        for _ in range(_ALIGNING_ROUNDS):
            scores = (centres / np.where(sds > 0, sds, np.inf) ** 2) @ features.swapaxes(1, 2)
            found = np.array([linear_sum_assignment(own, maximize=True)[1] for own in scores])
            if np.array_equal(found, orders):
                break
            orders, aligned = found, features[rows, found][leading]
            centres, sds = aligned.mean(axis=0), aligned.var(axis=0).mean(axis=0) ** 0.5
            sds = np.maximum(sds, 1e-3 * aligned.std(axis=(0, 1)))
        if not _are_apart(features[rows, orders][leading]):
            # Overlapping components align in many ways, but sort by location the same in any fit.
            return np.argsort(features[..., 0], axis=1)
        return orders[:, _ranking([own[rows, orders][leading] for own in each])]

    def relabelled(self, positions: np.ndarray) -> np.ndarray:
        return self.permuted(positions, self.orders(positions))

    def relabelled_like(self, draws: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`positions`, labelled as `draws` are once those have been relabelled."""
        orders = self.orders(np.vstack([draws, positions]), len(draws))
        return self.permuted(positions, orders[len(draws) :])

    def scrambled(self, positions: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Draws of the whole posterior, from those of one copy."""
        orders = np.argsort(random.random((len(positions), self.count)), axis=1)
        return self.permuted(positions, orders)

    def log_copies_missed(self, orders: np.ndarray) -> float:
        """The log of the whole posterior's mass over that of the copies which these draws cover."""
        shares = np.unique(orders, axis=0, return_counts=True)[1] / len(orders)
        return math.lgamma(self.count + 1) + float(shares @ np.log(shares))


def label_symmetry(bound: BoundModel, positions: np.ndarray) -> LabelSymmetry | None:
    """The symmetry with the fewest parts that holds at some of `positions`, (draws, size)."""
    is_plain = bound.treatment.interpret_parameters and not bound.source.carried
    if not (is_plain and len(positions) and (candidates := list(_candidates(bound)))):
        return None
    exact = bound.astype("float64")
    probes = positions[np.linspace(0, len(positions) - 1, _NUM_PROBES).astype(int)].astype(float)
    values = _values(exact, probes)
    images: list[Values] = []
    for symmetry in candidates:
        # A swap and a cycle generate every permutation.
        for order in np.r_[1, 0, 2 : symmetry.count], np.roll(np.arange(symmetry.count), 1):
            images.append(symmetry.swapped(values, np.tile(order, (_NUM_PROBES, 1))))
    stacked = {name: np.concatenate([each[name] for each in images]) for name in values}
    before = _heights(exact, probes)
    after = _heights(exact, _positions(exact, stacked)).reshape(len(candidates), 2, _NUM_PROBES)
    rounding = 1e-6 if exact.structure.uses_float32 else 1e-10
    with np.errstate(invalid="ignore"):
        holds = (np.abs(after - before) <= rounding * (100 + np.abs(before))).all(axis=(1, 2))
    return candidates[holds.argmax()] if holds.any() else None


def switching_labels(bound: BoundModel, positions: np.ndarray) -> LabelSymmetry | None:
    """The symmetry, if a valley parts the copies. Where none does, there is only one mode.

    Its draws are right as they stand, and ordering them would only bias each element.
    """
    if (symmetry := label_symmetry(bound, positions)) is None:
        return None
    swaps = np.tile(np.arange(symmetry.count), (math.comb(symmetry.count, 2), 1))
    for order, pair in zip(swaps, itertools.combinations(range(symmetry.count), 2), strict=True):
        order[list(pair)] = pair[::-1]
    probes = positions[np.linspace(0, len(positions) - 1, _VALLEY_PROBES).astype(int)]
    starts = np.repeat(probes, len(swaps), axis=0)
    ends = symmetry.permuted(starts, np.tile(swaps, (len(probes), 1)))
    lowest = log_densities(bound, (starts + ends) / 2).reshape(len(probes), -1).min(axis=1)
    return symmetry if np.median(log_densities(bound, probes) - lowest) > _LEAST_VALLEY else None


def _candidates(bound: BoundModel) -> Iterator[LabelSymmetry]:
    # A mixture has several rows for each component. Values with a mixture each have fewer terms.
    most = min(sum(map(math.prod, outline(bound).shapes)) // _TERMS_IN_COMPONENT, _MAX_COMPONENTS)
    structure = bound.structure
    # A site that no data depend on is symmetric alone, and belongs to no component.
    read = {n for site in structure.sites.values() if site.role != "latent" for n in site.reads}
    read = read.union(*map(structure.ancestors, read))
    sites = {name: structure.sites[name] for name in bound.layout if name in read}
    # Components are named in the order of their locations, if they have any.
    names = sorted(sites, key=lambda name: sites[name].family not in _LOCATIONS)
    lengths = {length for site in sites.values() for length in site.shape}
    for count in sorted(n for n in lengths | {2, 3} if 2 <= n <= most):
        parts: list[Part] = []
        for name in names:
            site = sites[name]
            axes = [axis for axis, length in enumerate(site.shape, 1) if length == count]
            parts += [Part((name,), a) for n in (1, 2) for a in itertools.combinations(axes, n)]
            parts += [Part((name,))] * (count == 2 and site.family in _SHARES)
            later = names[names.index(name) + 1 :]
            twins = [
                n for n in later if (sites[n].family, sites[n].shape) == (site.family, site.shape)
            ]
            others = itertools.combinations(twins[:_MAX_NAMED_APART], count - 1)
            parts += [Part((name, *rest)) for rest in others]
        for chosen in itertools.islice(_disjoint_sets(parts), _MAX_CANDIDATES):
            yield LabelSymmetry(bound, count, chosen)


def _disjoint_sets(parts: list[Part]) -> Iterator[tuple[Part, ...]]:
    """The sets of parts that share no site, smallest first."""
    level: list[tuple[int, ...]] = [()]
    while level:
        longer = []
        for chosen in level:
            taken = {name for number in chosen for name in parts[number].sites}
            for number in range(max(chosen, default=-1) + 1, len(parts)):
                if taken.isdisjoint(parts[number].sites):
                    longer.append((*chosen, number))
                    yield tuple(parts[each] for each in longer[-1])
        level = longer


def _are_apart(aligned: np.ndarray) -> bool:
    """Whether every two components of (draws, components, features) seldom come within an sd."""
    first, second = np.triu_indices(aligned.shape[1], 1)
    sds = aligned.std(axis=0)
    # Nested in the next call, this would take mypy minutes.
    distances: np.ndarray = np.abs(aligned[:, first] - aligned[:, second])
    gaps = np.quantile(distances, 0.05, axis=0)
    return bool((gaps > np.maximum(sds[first], sds[second])).any(axis=1).all())


def _ranking(parts: list[np.ndarray]) -> np.ndarray:
    """The components in order of the first feature that sets them all apart, or comes nearest."""
    features = np.concatenate(parts, axis=2)
    gaps = np.diff(np.sort(features.mean(axis=0), axis=0), axis=0).min(axis=0)
    clarity = np.minimum(gaps / (features.std(axis=0).max(axis=0) + 1e-300), _CLEAR_GAP)
    return np.argsort(features.mean(axis=0)[:, np.nan_to_num(clarity).argmax()])


def _heights(bound: BoundModel, positions: np.ndarray) -> np.ndarray:
    """Of the constrained values, since a bijection need not treat components alike."""
    log_density, jacobian, _ = scores_at(bound, positions)
    with np.errstate(invalid="ignore"):
        return log_density - jacobian


def _values(bound: BoundModel, positions: np.ndarray) -> Values:
    return at_positions(bound, _constrain, positions)


def _constrain(bound: BoundModel, position: Any, data: Batch) -> dict[str, Any]:
    values = bound.constrain(position, data)
    return {name: values[name] for name in bound.layout}


def _positions(bound: BoundModel, values: Values) -> np.ndarray:
    return at_positions(bound, _unconstrain, values)


def _unconstrain(bound: BoundModel, values: Values, data: Batch) -> Any:
    return bound.unconstrain(values, data)
