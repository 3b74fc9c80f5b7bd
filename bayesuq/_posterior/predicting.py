"""From a fit and a query to a predictive: the one way that every prediction takes."""

import numpy as np

from bayesuq._model.bound import BoundModel
from bayesuq._posterior.discrete_draws import positions_to_predict
from bayesuq._posterior.record import FitState
from bayesuq._predictive.predictive import Predictive, predictive_of
from bayesuq._queries.query import Query


def predictive_for(
    state: FitState,
    bound: BoundModel,
    query: Query,
    key: np.ndarray,
    new_labels: tuple[str, ...] = (),
) -> Predictive:
    """The target's distribution on the rows of `query`, which was made for `bound`."""
    return predictive_of(
        bound,
        query,
        positions_to_predict(state, bound, query),
        key=key,
        anchors=state.draws.anchors,
        anchor_index=state.draws.anchor_index,
        new_labels=new_labels,
    )
