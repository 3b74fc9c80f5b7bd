"""A model's terms as functions of a field, and the probes that give their Hessian."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayesuq._analysis.starts import reference_position
from bayesuq._conditioning.conditional import Given
from bayesuq._conditioning.precision import Sparsity
from bayesuq._conditioning.probes import Probes, learn_probes
from bayesuq._conditioning.sparse import Pattern, along_both
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch


def terms_of(
    given: Given, field: Sparsity, sites: tuple[str, ...]
) -> Callable[[Any], dict[str, Any]]:
    """From the packed field to these sites' log probabilities."""

    def terms(effects: Any) -> dict[str, Any]:
        found = given.sites(field.unpack(effects))
        return {name: found[name].log_prob for name in sites}

    return terms


def probes_of(bound: BoundModel, field: Sparsity, pattern: Pattern) -> Probes | None:
    """For a model in its own coordinates."""
    start, zero = reference_position(bound), np.zeros(field.size)
    settings: dict[str, Any] = {"field": field, "sites": pattern.sites}
    program = bound.compile(_bend, start, zero, zero, zero, bound.data, **settings)

    def bends(index: int, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        random = np.random.default_rng(index)
        # Unscaled inputs allow only small effects, as the start's size shows.
        effects = random.uniform(-1, 1, field.size) * min(np.abs(start).max(), 1) / 4
        position = start / 2 + random.uniform(-1, 1, bound.size)
        pairs = zip(firsts, seconds, strict=True)
        return np.array([program.numpy(position, effects, *pair, bound.data) for pair in pairs])

    pairs = pattern.directions[np.array(np.triu_indices(len(pattern.directions)))]
    return learn_probes(
        pattern,
        lambda index: bends(index, *pairs),
        lambda index, directions: bends(index, directions, directions),
    )


def _bend(
    bound: BoundModel,
    position: Any,
    effects: Any,
    first: Any,
    second: Any,
    data: Batch,
    *,
    field: Sparsity,
    sites: tuple[str, ...],
) -> Any:
    terms = terms_of(Given.at(bound, position, data), field, sites)
    return along_both(terms, sites, effects, first, second)
