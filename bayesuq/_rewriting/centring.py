"""Coordinates between centred and non-centred, and how warm-up learns them for each element.

The idea of learning them is from Gorinova, Moore and Hoffman (2020). The form, in which the
centring follows the prior's scale, is close to Kleppe's (2019) dynamic rescaling.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesuq._analysis.findings import Finding, listed
from bayesuq._conditioning.full_conditionals import FieldPrior
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import (
    Coordinates,
    innermost,
    this_step,
    unconstrained,
    with_innermost,
)
from bayesuq._model.evaluation import at_positions
from bayesuq._model.sites import Message, Site, bijection_of, run_model
from bayesuq._model.source import Batch
from bayesuq._rewriting.location_scale import (
    FAMILIES,
    Elements,
    PseudoData,
    elements_of,
    place,
    prior_score,
)
from bayesuq._rewriting.markov_fields import (
    Spectra,
    field_at,
    field_priors,
    find_spectrum,
)
from bayesuq._rewriting.rewrite import Rewrite, Rewritten

_NAME = "centre"


class Learnt(NamedTuple):
    """What stands in for the data, for each site that is centred."""

    sites: dict[str, PseudoData]


@dataclass(frozen=True)
class Centring(Coordinates):
    """The sites in `names` move in the coordinates that their `Learnt` state gives them.

    Those among them that are `fields` do so in the bases of their `Spectra`.
    """

    names: tuple[str, ...] = ()
    fields: tuple[FieldPrior, ...] = ()

    def priors(self, model: Model, blocks: Mapping[str, Any], data: Batch) -> dict[str, Any]:
        """What stands in for each field's distribution. It reads no block that is centred."""
        return {prior[0]: field_at(model, prior, blocks, data) for prior in self.fields}

    def sites(self, model: Model, position: Any, data: Batch) -> dict[str, Site]:
        blocks = {name: block.read(position) for name, block in self.layout.items()}
        pseudo, priors = data.state(Learnt).sites, self.priors(model, blocks, data)

        def latent(message: Message) -> Any:
            name = message["name"]
            value = this_step(blocks[name], message)
            if name in self.names:
                own = PseudoData(*(this_step(part, message) for part in pseudo[name]))
                value = place(priors.get(name, message["fn"]), value, own)
                if message["infer"].get("_scan_current_index") is None:
                    blocks[name] = value
            return bijection_of(message)[0](value)

        sites = run_model(model, data.arguments, latent)
        for name, block in blocks.items():
            site, log_volume = sites[name], jnp.zeros(())
            if name in self.names:
                block = unconstrained(site).reshape(block.shape) if site.scanned else block
                elements = elements_of(priors.get(name, site.distribution), block)
                log_volume = jnp.log(elements.centre_and_spread(pseudo[name])[1]).sum()
                log_volume += priors[name].basis.log_determinant if name in priors else 0
            sites[name] = replace(site, unconstrained=block, log_volume=log_volume)
        return sites

    def to_model(self, model: Model, position: Any, key: Any, data: Batch) -> tuple[Any, Any]:
        sites = self.sites(model, position, data)
        parts = [jnp.ravel(sites[name].unconstrained) for name in self.layout]
        return jnp.concatenate(parts), sum(sites[name].log_volume for name in self.names)

    def locate(self, model: Model, sites: Mapping[str, Site], data: Batch) -> Any:
        parts = {name: unconstrained(sites[name]) for name in self.layout}
        priors = self.priors(model, parts, data)
        for name in self.names:
            elements = elements_of(priors.get(name, sites[name].distribution), parts[name])
            parts[name] = elements.coordinates(data.state(Learnt).sites[name])
        return jnp.concatenate([jnp.ravel(part) for part in parts.values()])


def non_centred(
    bound: BoundModel, names: tuple[str, ...], fields: tuple[FieldPrior, ...] = ()
) -> BoundModel:
    """The model with these sites in coordinates that warm-up may go on to centre."""
    shapes = {name: bound.layout[name].shape for name in names}
    pseudo = {name: PseudoData(*np.zeros((2, *shapes[name]), bound.dtype)) for name in names}
    moved = replace(
        bound,
        coordinates=with_innermost(
            bound.coordinates, Centring(bound.structure.layout, names, fields)
        ),
    )
    return moved.with_state(Learnt(pseudo))


def centrable(bound: BoundModel) -> tuple[str, ...]:
    """The location-scale sites whose prior other latents set, apart from integrated effects."""
    structure = bound.structure
    return tuple(
        name
        for name in bound.layout
        if structure.sites[name].family in FAMILIES
        and structure.sites[name].parents
        and structure.ancestors(name) <= bound.layout.keys()
    )


def _centre(original: BoundModel, bound: BoundModel, attempt: int) -> Rewritten | Finding:
    found = {
        prior: find_spectrum(original, bound, prior) for prior in field_priors(bound) if not attempt
    }
    spectra = {prior[0]: spectrum for prior, spectrum in found.items() if spectrum}
    chosen = {*spectra, *centrable(bound)}
    names = tuple(name for name in bound.layout if name in chosen)
    if attempt or not names:
        return Finding(_NAME, "no site that is left has a location or scale that latents set")
    claim = (
        f"each element of {listed(names)} was centred as far as the data pin it down "
        "(reparameterize=False turns this off)"
    )
    fields = tuple(prior for prior in found if prior[0] in spectra)
    bound = bound.with_state(Spectra(spectra)) if spectra else bound
    return Rewritten(non_centred(bound, names, fields), Finding(_NAME, claim))


CENTRE = Rewrite(
    _NAME,
    frozenset({"coordinates"}),
    _centre,
    lambda bound: bool(centrable(bound) or field_priors(bound)),
)


def _describe(bound: BoundModel, position: Any, data: Batch) -> dict[str, tuple[Elements, Any]]:
    sites, found = bound.sites(position, data), {}
    centring, blocks = (
        innermost(bound.coordinates),
        {n: sites[n].unconstrained for n in bound.structure.layout},
    )
    assert isinstance(centring, Centring)
    priors = centring.priors(bound.source.function, blocks, data)
    for name in centring.names:
        prior = priors.get(name, sites[name].distribution)
        elements = elements_of(prior, blocks[name])
        found[name] = elements, prior_score(prior, elements)
    return found


def recentre(
    bound: BoundModel, positions: np.ndarray, gradients: np.ndarray
) -> tuple[BoundModel, np.ndarray]:
    """Learn the centring from (chains, draws, size) positions and the log density's gradients.

    Returns:
        The model in its new coordinates, and the same draws in those.
    """
    described = at_positions(bound, _describe, positions.reshape(-1, bound.size))
    moved, learnt = positions.copy(), {}
    for name, old in jax.device_get(bound.data.state(Learnt).sites).items():
        block = bound.layout[name]
        own, shape = np.s_[..., block.start : block.stop], (*positions.shape[:2], *block.shape)
        elements, score = jax.tree.map(
            lambda a, s=shape: a.reshape(s).astype(float), described[name]
        )
        with np.errstate(all="ignore"):
            spread = elements.centre_and_spread(old)[1]
            slope = gradients[own].reshape(shape) / spread
            new = _regress(elements.value, slope - score, instrument=slope * spread**2)
            usable = np.isfinite(elements.coordinates(new)).all(axis=(0, 1))
            new = PseudoData(*np.where(usable, new, old).astype(bound.dtype))
            moved[own] = elements.coordinates(new).reshape(moved[own].shape)
        learnt[name] = new
    return bound.with_state(Learnt(learnt)), moved


def _regress(value: np.ndarray, slope: np.ndarray, instrument: np.ndarray) -> PseudoData:
    """The Gaussian whose log has about this slope, `shift - precision * value`, at these draws.

    The slope also moves with other elements, which are correlated with this one. By Stein's lemma
    they are uncorrelated with the whole gradient, so that serves as an instrument. Until it is
    strong enough, the ratio of spreads is a safer estimate; both are exact for a lone Gaussian.
    """

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.mean((a - a.mean(axis=1, keepdims=True)) * b, axis=(0, 1))

    variance, strength = covariance(value, value), -covariance(value, instrument)
    count = value.shape[0] * (value.shape[1] - 1)
    is_strong = strength > 3 * np.sqrt(variance * covariance(instrument, instrument) / count)
    precision = np.where(
        is_strong,
        np.maximum(covariance(slope, instrument) / strength, 0),
        np.sqrt(covariance(slope, slope) / variance),
    )
    return PseudoData(precision, np.mean(slope + precision * value, axis=(0, 1)))
