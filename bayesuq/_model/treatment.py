"""Whether a model is treated as a neural network. It chooses defaults, and excuses no check."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple

from bayesuq._model.structure import Structure
from bayesuq._runtime.threads import is_vectorising


@dataclass(frozen=True)
class Treatment:
    """The questions that being a network answers.

    Attributes:
        interpret_parameters: Whether single parameters mean something, and so are summarised.
        train_stochastically: Whether methods should take their defaults for networks.
        reason: A note for the user; empty for an ordinary model.
        is_trained: Whether its module holds trained weights, for methods to start from.
        tune_prior: Whether its prior is a placeholder, for methods to tune if they can.
    """

    interpret_parameters: bool = True
    train_stochastically: bool = False
    reason: str = ""
    is_trained: bool = False
    tune_prior: bool = False


class Declaration(NamedTuple):
    """What a model that is a network by construction says of itself.

    `unfrozen` is the same network with every layer uncertain.
    """

    is_trained: bool
    tune_prior: bool
    needs_float64: bool
    unfrozen: Any


@singledispatch
def declaration_of(model: Any) -> Declaration | None:
    """Models that are networks by construction register here."""
    return None


def is_single_precision(model: Any, structure: Structure) -> bool:
    """Whether a network's default is float32. XLA has no fast convolution in float64."""
    if declared := declaration_of(model):
        return not declared.needs_float64
    return structure.dataflow.convolves or is_vectorising()


def choose_treatment(model: Any, structure: Structure, network: bool | None) -> Treatment:
    """`network` is the user's word, or `None` to guess from the model's operations."""
    if network is not False and (declared := declaration_of(model)):
        return Treatment(False, True, "", declared.is_trained, declared.tune_prior)
    if not (structure.has_hidden_layer if network is None else network):
        return Treatment()
    opening = (
        "The model is treated as a network, as asked"
        if network
        else "The model was taken for a network, since it multiplies weights by an activation of "
        "other weights (network=False says otherwise)"
    )
    return Treatment(
        interpret_parameters=False,
        train_stochastically=True,
        reason=f"{opening}. Methods use their defaults for networks, and chains that agree only "
        'in their predictions are "unchecked".',
    )
