"""Whether a model's discrete latents are independent, a chain, or few; and so how to sum them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bayesuq._conditioning.elimination import Discrete, Elimination
from bayesuq._errors import UnsupportedModelError
from bayesuq._jaxpr.elements import follow_spans, span_of
from bayesuq._model.bound import BoundModel
from bayesuq._model.coordinates import sites_with
from bayesuq._model.sites import Site
from bayesuq._model.source import Batch

# Each assignment is a run of the model, and all are held at once.
_MAX_TERMS = 50_000_000
_MAX_ASSIGNMENTS = 2**16


def plan_elimination(bound: BoundModel) -> Elimination:
    structure = bound.structure
    sites = [
        Discrete(name, facts.shape, *facts.values, facts.scanned)
        for name in structure.discrete
        if (facts := structure.sites[name]).values
    ]
    readers = [
        name
        for name, facts in structure.sites.items()
        if facts.role != "deterministic" and not facts.reads.isdisjoint(structure.discrete)
    ]
    readers = list(dict.fromkeys([*structure.discrete, *readers]))
    largest = max(sites, key=lambda site: site.size)
    local = tuple(site for site in sites if site.shape == largest.shape and site.size > 1)
    inputs = (np.zeros(bound.size, bound.dtype), bound.data)
    program = bound.compile(_spans, *inputs, quick=True, local=local, readers=tuple(readers))
    spans, supports = program.numpy(*inputs)
    if moved := [name for name, span in supports.items() if span == 0]:
        raise cannot_sum(bound, f"the support of {moved[0]!r} depends on them. Give it a fixed one")
    reach = {name: (span[0] + span[1]).max(initial=0) for name, span in spans.items()}
    widest, candidates = max(reach, key=reach.__getitem__), []
    if local and reach[widest] <= 1:
        units = {name: _last_units(span[1], largest.size) for name, span in spans.items()}
        joint = tuple(site for site in sites if site not in local)
        candidates.append(Elimination(joint, local, bool(reach[widest]), units))
    as_one = {name: np.zeros(span.shape[1:], int) for name, span in spans.items()}
    candidates.append(Elimination(tuple(sites), (), False, as_one))
    most = min(_MAX_ASSIGNMENTS, _MAX_TERMS // sum(span[0].size for span in spans.values()))
    for candidate in candidates:
        if math.prod(candidate.shape) <= most:
            return candidate
    if local and reach[widest] > 1:
        raise cannot_sum(
            bound,
            f"one term of site {widest!r} reads several elements of {largest.name!r}, so they are "
            "neither independent nor a first-order Markov chain, and there are too many to try "
            "every combination. Use a continuous prior, such as a horseshoe for spike and slab",
        )
    raise cannot_sum(
        bound,
        f"they have over {most:,} combinations of values. Give each kind of discrete latent one "
        "site, with a plate or scan over its elements, or give them fewer values",
    )


def _last_units(greatest: np.ndarray, num_units: int) -> np.ndarray | None:
    if greatest.shape[:1] == (num_units,) and (np.arange(num_units) == greatest.T).all():
        return None
    return np.maximum(greatest, 0).astype(int)


def _spans(
    bound: BoundModel,
    position: Any,
    data: Batch,
    *,
    local: tuple[Discrete, ...],
    readers: tuple[str, ...],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The spans of each reader's terms, and 0 for the continuous whose support may move."""
    discrete, numbers = (
        bound.structure.discrete,
        {s.name: s.arranged(np.arange(s.size)) for s in local},
    )

    def run(*blocks: Any) -> dict[str, Site]:
        named = dict(zip(bound.layout, blocks, strict=True))
        return sites_with(bound.source.function, named, data.arguments)

    def log_probs(*blocks: Any) -> dict[str, Any]:
        sites = run(*blocks)
        return {name: sites[name].log_prob for name in readers}

    def continuous(*blocks: Any) -> dict[str, Any]:
        sites = run(*blocks)
        return {n: sites[n].value for n in readers if n in bound.layout and n not in discrete}

    def tracked(is_latent: Callable[[str], bool]) -> list[Any]:
        return [
            (block.read(position), span_of(block.shape, numbers.get(n), is_latent=is_latent(n)))
            for n, block in bound.layout.items()
        ]

    values = follow_spans(continuous, tracked(discrete.__contains__))
    moves = {name: span[2].max() for name, span in values.items()}
    return follow_spans(log_probs, tracked(lambda _: True)), moves


def cannot_sum(bound: BoundModel, reason: str) -> UnsupportedModelError:
    names = " and ".join(map(repr, bound.structure.discrete))
    return UnsupportedModelError(
        f"The discrete {names} cannot be summed out of the model: {reason}."
    )
