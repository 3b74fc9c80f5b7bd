"""A model with dropout, running statistics or `numpyro.param`, made fit to train, or refused."""

from dataclasses import replace

from bayesuq._errors import UnsupportedModelError
from bayesuq._model.bound import BoundModel, bind, layer_names
from bayesuq._model.layers import Mode
from bayesuq._model.source import Batch
from bayesuq._model.unsampled import KEY_TAG, PARAM_TAG, STATE_TAG, site_of


def _parameters(bound: BoundModel) -> list[str]:
    found = (site_of(tag) for tag in bound.structure.unsampled if tag.startswith(PARAM_TAG))
    # LocScaleReparam's degree of centring changes coordinates, not the posterior.
    return [n for n in found if f"{n.removesuffix('_centered')}_decentered" not in bound.layout]


def refuse_unsampled(bound: BoundModel) -> None:
    """For a method that needs a fixed density, with a prior on all that it is to learn."""
    if frozen := _parameters(bound):
        raise UnsupportedModelError(
            f"{', '.join(map(repr, frozen))} would stay at the initial value: a numpyro.param, or "
            "a module weight that no prior matched, has no posterior. Give it a prior with "
            "numpyro.sample or in the module's prior, or make it a constant. map, mle and "
            "deep_ensemble optimise it."
        )
    if KEY_TAG in bound.structure.unsampled:
        layers = layer_names(bound, "dropout")
        cause = f"the dropout in {layers}" if layers else "numpyro.prng_key(), as with dropout"
        raise UnsupportedModelError(
            f"The model's density depends on {cause}, so it is random, and this method needs a "
            "fixed one. Switch that off, or wrap the module in bq.Network, which does. map, "
            "deep_ensemble, swag and mc_dropout train a network with it."
        )


def for_training(bound: BoundModel, mode: Mode = "predict") -> BoundModel:
    """The model whose positions also carry what training changes, and that predicts in `mode`."""
    if bound.source.mode or bound.source.carried:
        return bound
    return bound.derived(_carrying, mode) or bound


def _carrying(bound: BoundModel, mode: Mode) -> BoundModel | None:
    parameters = tuple(PARAM_TAG + name for name in _parameters(bound))
    # Until they are carried, parameters bring along the random key that initialised them.
    optimised = bind(replace(bound.source, carried=parameters)) if parameters else bound
    structure = optimised.structure
    # If its weights are all parameters, only with those can it be seen to be a network.
    is_network = (bound if bound.size else optimised).treatment.train_stochastically
    has_state = any(not tag.startswith(PARAM_TAG) for tag in structure.unsampled)
    if not (is_network and (has_state or any(layer.trains for layer in structure.layers))):
        refuse_unsampled(optimised)
        return optimised if parameters else None
    if mode == "dropout" and bound.treatment.is_trained:
        return bind(replace(bound.source, mode=mode, carried=(KEY_TAG,)))
    # Only in prediction do running statistics reach the density.
    tags = bind(replace(bound.source, mode=mode, carried=parameters)).structure.unsampled
    state = tuple(tag for tag in tags if not tag.startswith(PARAM_TAG))
    source = replace(bound.source, mode=mode, carried=parameters + state)
    carrying = bind(source)
    # With its statistics held, a normalised linear map no longer looks like a network.
    return (
        carrying if carrying.treatment.train_stochastically else bind(replace(source, network=True))
    )


def has_statistics(bound: BoundModel) -> bool:
    return any(tag.startswith(STATE_TAG) for tag in bound.source.carried)


def in_training(bound: BoundModel, data: Batch, seed: object) -> Batch:
    """A batch on which layers train, with noise from a uint32 `seed`. Traceable."""
    if bound.source.mode is None:
        return data
    static = replace(data.arguments.static, mode="train")
    return replace(data, arguments=replace(data.arguments, static=static, seed=seed))


def training_notes(bound: BoundModel) -> tuple[str, ...]:
    """What became of the model's parameters and layers."""
    notes, carried = [], bound.source.carried
    if names := [repr(site_of(tag)) for tag in carried if tag.startswith(PARAM_TAG)]:
        notes.append(f"{', '.join(names)} had no prior, and was optimised with the rest.")
    if (layers := layer_names(bound, "normalisation")) and has_statistics(bound):
        notes.append(f"{layers} trained on each batch's statistics, and predict with each draw's.")
    if bound.source.mode == "predict" and (layers := layer_names(bound, "dropout")):
        notes.append(f"The dropout in {layers} was on in training, and is off in predictions.")
    if bound.treatment.is_trained and "noise" in bound.structure.sites:
        notes.append(
            "The noise comes from rows that the network was trained on, so intervals may be too "
            "narrow. Given held-out rows, bq.recalibrate or bq.conformalize mends that."
        )
    return tuple(notes)
