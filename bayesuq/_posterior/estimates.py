"""A fit's parameters one by one, under their labels."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from bayesuq._posterior.record import FitState


def elements(
    state: FitState, sites: Iterable[str], most_per_site: int | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the draws, (draws,), of each element of these sites."""
    for site in sites:
        values = state.values[site]
        for index in islice(np.ndindex(values.shape[1:]), most_per_site):
            yield state.dimensions.element(site, index), values[(slice(None), *index)].astype(float)


def estimate(draws: np.ndarray) -> tuple[float, ...]:
    """The mean, the standard deviation, and the 5% and 95% quantiles."""
    with np.errstate(invalid="ignore", over="ignore"):
        return draws.mean(), draws.std(), *np.quantile(draws, (0.05, 0.95))
