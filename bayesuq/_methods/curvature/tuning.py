"""What Laplace's method sets on held-out rows, and which rows those are."""

from typing import Any, NamedTuple

from bayesuq._errors import DataError, UnsupportedModelError
from bayesuq._methods.held_out.folds import (
    FEWEST_ROWS,
    can_hold_out,
    can_overfit,
    validation_batches,
)
from bayesuq._model.bound import BoundModel
from bayesuq._model.source import Batch
from bayesuq._model.treatment import declaration_of


class Tuning(NamedTuple):
    """Whether held-out rows set the `noise` and the `spread`, and the user's own such rows."""

    noise: bool = False
    spread: bool = False
    validation: tuple[Batch, ...] = ()

    @property
    def holds_out(self) -> bool:
        return self.noise or self.spread


def choose_tuning(
    bound: BoundModel, validation: Any, *, noise: bool, spread: bool | None, is_given: bool
) -> Tuning:
    """From the user's settings. `is_given` says that they gave the weights, as `at`."""
    if not bound.treatment.train_stochastically:
        if validation is not None:
            raise DataError(
                "validation tunes the Gaussian round a network, and this model has no hidden "
                "layer. Leave it out."
            )
        return Tuning()
    if validation is not None:
        if spread is False and not noise:
            raise DataError("These settings leave validation nothing to tune. Leave it out.")
        return Tuning(noise, spread is not False, validation_batches(bound, validation))
    if spread is None:
        # A prior is the user's last word if it comes with their weights, or as a `prior_scale`.
        is_declared = declaration_of(bound.source.function) is not None
        spread = bound.treatment.tune_prior if is_declared else not is_given
    if can_hold_out(bound):
        return Tuning(noise, spread)
    if spread and can_overfit(bound):
        raise UnsupportedModelError(
            f"laplace calibrates a network on held-out rows, which takes at least {FEWEST_ROWS} "
            "independent ones. Use mclmc, or bq.Laplace(tune_prior=False) for the Gaussian of the "
            "model as it is written."
        )
    return Tuning()
