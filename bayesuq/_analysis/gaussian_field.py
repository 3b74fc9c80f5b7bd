"""Which sites of a model count as its Gaussian effects."""

from bayesuq._analysis.analysis import GAUSSIAN, analysis_of
from bayesuq._model.bound import BoundModel

# A site with no more elements, and a fixed prior, may well be a log scale or the like.
_FEW = 4


def field_of(bound: BoundModel) -> list[str]:
    """Sites whose joint prior is Gaussian. Any choice is valid, since weights correct for it."""
    polynomials, sites = analysis_of(bound).degrees, bound.structure.sites
    sizes = {name: block.stop - block.start for name, block in bound.layout.items()}
    field: list[str] = []
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        alone, together = (polynomials.degrees(names) for names in ([name], [*field, name]))
        pairs = zip(alone.parameters, together.parameters, strict=True)
        is_linear = all(degree <= 1 for own, degree in pairs if own)
        is_effect = is_linear or sizes[name] > _FEW or (sites[name].parents and sizes[name] > 1)
        is_gaussian = sites[name].family in {*GAUSSIAN, "CAR", "ImproperUniform"}
        if is_gaussian and is_effect and together.prior <= 2:
            field.append(name)
    return field or [name for name in sizes if sites[name].family in GAUSSIAN][:1]
