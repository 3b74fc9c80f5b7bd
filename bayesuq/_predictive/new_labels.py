"""The labels of new groups. Every call numbers them alike, so only they tell the groups apart."""

from typing import Any

import numpy as np

from bayesuq._model.arguments import is_numbers, select
from bayesuq._model.bound import BoundModel
from bayesuq._queries.matching import coded


def new_labels(bound: BoundModel, data: Any) -> tuple[str, ...]:
    """Each label in `data` that the fit did not see, with its argument's name, sorted."""
    if not bound.source.categories:
        return ()
    given = select(bound.source.function, data)[0]
    codes = coded(bound, given)
    found: set[str] = set()
    for name, known in bound.source.categories.items():
        if codes.get(name) is not given.get(name) and is_numbers(codes[name]):
            labels = np.ravel(np.asarray(given[name], object))[np.ravel(codes[name]) >= len(known)]
            found |= {f"{name}={label}" for label in labels}
    return tuple(sorted(found))
