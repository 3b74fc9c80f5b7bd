"""What the conformal predictors that need no held-out rows have in common."""

import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from bayesuq._conformal.bands import tidy
from bayesuq._conformal.overlap import training_data
from bayesuq._conformal.ranks import conformal_rank, warn_too_few
from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._families.censoring import is_censored
from bayesuq._fitted.posterior import Posterior, fit_state, posterior_tree, read_posterior
from bayesuq._model.arguments import Model
from bayesuq._posterior.netcdf import save_tree
from bayesuq._predictive.predictive import Predictive, mixture_of
from bayesuq._predictive.regions import LabelSets, Region, check_level, indexed_like
from bayesuq._queries.matching import target_rows

if TYPE_CHECKING:
    import xarray


class InSampleConformal(ABC):
    """A conformal predictor that is a function of one posterior."""

    _kind: ClassVar[str]

    def __init__(self, posterior: Posterior) -> None:
        if not isinstance(posterior, Posterior):
            raise DataError(
                f"{self._kind} takes the result of bq.fit, not a {type(posterior).__name__}."
            )
        bound = fit_state(posterior).bound
        if bound is not None and target_rows(bound).kind != "independent":
            raise UnsupportedModelError(
                f"{self._kind} reweights single rows, but this model couples its rows. Use "
                "conformalize with held-out rows."
            )
        self._posterior = posterior

    def region(self, data: Any, level: float = 0.9) -> Region:
        """`Intervals` or `LabelSets` for the rows of `data`, at any level."""
        check_level(level)
        predictive, rows = self._posterior.predict(data, units="new"), self._count_rows()
        rank = conformal_rank(rows, level)
        if rank <= rows:
            return indexed_like(self._region_at(predictive, rank), data)
        warn_too_few(rows, level, "usable training rows", stacklevel=2)
        if predictive.kind == "categorical":
            return LabelSets(np.ones(predictive.probs.shape, bool))
        endless = np.full(mixture_of(predictive).shape, np.inf)
        return tidy(predictive, -endless, endless)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a netCDF file for `bq.load`. It holds the fit and its training data."""
        save_tree(posterior_tree(self._posterior), path, self._kind)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._posterior.method})"

    @abstractmethod
    def _count_rows(self) -> int:
        """How many training rows have a score."""

    @abstractmethod
    def _region_at(self, predictive: Predictive, rank: int) -> Region:
        """The outcomes that are no stranger than the training row of this rank."""

    def _on_training_rows(self) -> tuple[Predictive, np.ndarray]:
        y = training_outcomes(self._posterior, self._kind)
        return self._posterior.predict(training_data(self._posterior), units="new"), y

    @classmethod
    def _from_tree(cls, tree: "xarray.DataTree", model: Model | None) -> Self:
        return cls(read_posterior(tree, model))


def training_outcomes(posterior: Posterior, name: str) -> np.ndarray:
    """The fit's own outcomes, or a refusal if some are censored."""
    y = posterior.observed(training_data(posterior))
    if is_censored(y).any():
        raise UnsupportedModelError(
            f"{name} cannot rank censored training rows, so it would not cover the true values. "
            "Use bq.conformalize with held-out rows."
        )
    return y
