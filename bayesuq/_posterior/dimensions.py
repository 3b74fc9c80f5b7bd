"""Which plate each axis of a site runs along, and the labels of the plates' members."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesuq._model.bound import BoundModel
from bayesuq._posterior.draws import constrained_draws

_NUM_PROBES = 3


@dataclass(frozen=True)
class Dimensions:
    """Names for a fit's axes.

    Attributes:
        plates: For each site, the plate of each axis; `None` for an axis that has none.
        labels: The members' labels, by plate or by a name such as `beta_dim_0`.
    """

    plates: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    labels: Mapping[str, list[Any]] = field(default_factory=dict)

    def plate(self, site: str, axis: int) -> str | None:
        plates = self.plates.get(site, ())
        return plates[axis] if axis < len(plates) else None

    def labels_of(self, site: str, axis: int) -> list[Any] | None:
        own = self.labels.get(f"{site}_dim_{axis}")
        return self.labels.get(self.plate(site, axis) or "", own)

    def element(self, site: str, index: tuple[int, ...]) -> str:
        """An element's name, such as `effect[Choate]` or `beta[2]`."""
        labels = [self.labels_of(site, axis) for axis in range(len(index))]
        parts = [str(known[i] if known else i) for i, known in zip(index, labels, strict=True)]
        return f"{site}[{', '.join(parts)}]" if index else site


def dimensions_of(bound: BoundModel, position: np.ndarray) -> Dimensions:
    """Equal lengths prove nothing, so an axis or a column is tied to a plate only by a test."""
    plates: dict[str, list[str | None]] = {}
    for name, site in bound.structure.sites.items():
        plates[name] = [None] * len(site.shape)
        for plate, axis in site.plate_axes.items():
            if -axis <= len(site.shape) and site.shape[axis] == site.plates[plate]:
                plates[name][axis] = plate
    members = _members(bound, plates)
    labels = {}
    for argument, names in bound.source.categories.items():
        for plate in _indexed_plates(bound, position, argument, members):
            unnamed = range(len(names), members[plate].max() + 1)
            labels[plate] = [*map(str, [*names, *(f"#{n}" for n in unnamed)])] if unnamed else names
    for plate, member in members.items():
        for name, axis in _following_axes(bound, position, member, plates):
            if plate not in plates[name]:
                plates[name][axis] = plate
    return Dimensions(plates, {**labels, **bound.source.coords})


def _members(bound: BoundModel, plates: Mapping[str, list[Any]]) -> dict[str, np.ndarray]:
    """For each plate of latent sites, the member that each coordinate belongs to, or -1."""
    members: dict[str, np.ndarray] = {}
    for name, block in bound.layout.items():
        for axis, plate in enumerate(plates[name]):
            if plate is not None:
                member = members.setdefault(plate, np.full(bound.size, -1))
                member[block.start : block.stop] = np.indices(block.shape)[axis].ravel()
    return members


def _spread(count: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, _NUM_PROBES).astype(int))


def _indexed_plates(
    bound: BoundModel, position: np.ndarray, argument: str, members: Mapping[str, np.ndarray]
) -> list[str]:
    """The plates where moving a row to another group changes just those two members' gradients."""
    codes, count = bound.arguments.values[argument], len(bound.source.categories[argument])
    found = [plate for plate, member in members.items() if member.max() + 1 >= count]
    if argument in found:
        return [argument]
    if not found or argument in bound.structure.observed_arguments(bound.structure.row_sites):
        return []
    before = bound.value_and_grad(position)[1]
    moved: set[str] = set()
    # A model that counts the groups of an untraced array must not lose one.
    spare = (np.bincount(codes.ravel())[codes] > 1) | (argument in bound.arguments.arrays)
    entries = np.flatnonzero(spare)
    for entry in entries[_spread(len(entries))] if len(entries) else ():
        other = codes.copy()
        other.flat[entry] = (codes.flat[entry] + 1) % count
        variant = bound.with_data({argument: other}, bound.source.weights)
        changed = ~np.isclose(variant.value_and_grad(position)[1], before, rtol=1e-6, atol=0)
        pair = {codes.flat[entry], other.flat[entry]}
        touched = {plate: set(members[plate][changed]) - {-1} for plate in found}
        found = [plate for plate in found if touched[plate] <= pair]
        moved.update(plate for plate in found if touched[plate] == pair)
    found = [plate for plate in found if plate in moved]
    # Any plate of two passes that test.
    return [] if count <= 2 and len(found) > 1 else found


def _following_axes(
    bound: BoundModel, position: np.ndarray, member: np.ndarray, plates: Mapping[str, list[Any]]
) -> list[tuple[str, int]]:
    """The unnamed axes of deterministic sites on which moving a member moves its entry alone."""
    size = member.max() + 1
    candidates = [
        (name, axis)
        for name, site in bound.structure.sites.items()
        for axis, length in enumerate(site.shape)
        if site.role == "deterministic" and length == size and plates[name][axis] is None
    ]
    if not candidates:
        return []
    probes = _spread(size)
    points = np.vstack([position, position + 0.5 * (member == probes[:, None])])
    values = constrained_draws(bound, points)[0]

    def follows(name: str, axis: int) -> bool:
        changed = np.moveaxis(values[name][1:] != values[name][0], axis + 1, 1)
        entries = changed.reshape(len(probes), size, -1).any(axis=2)
        return np.array_equal(entries, probes[:, None] == np.arange(size))

    return [(name, axis) for name, axis in candidates if name in values and follows(name, axis)]
