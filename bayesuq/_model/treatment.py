"""Whether a model is treated as a neural network. It chooses defaults, and excuses no check."""

from dataclasses import dataclass

from bayesuq._model.structure import Structure


@dataclass(frozen=True)
class Treatment:
    """The two questions that being a network answers.

    Attributes:
        interpret_parameters: Whether single parameters mean something, and so are summarised.
        train_stochastically: Whether methods should take their defaults for networks.
        reason: A note for the user; empty for an ordinary model.
    """

    interpret_parameters: bool = True
    train_stochastically: bool = False
    reason: str = ""


def choose_treatment(structure: Structure, network: bool | None) -> Treatment:
    """`network` is the user's word, or `None` to guess from the model's operations."""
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
