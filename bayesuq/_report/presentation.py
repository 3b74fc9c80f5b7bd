"""What a caller knows about the data that the model does not: names and units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bayesuq._posterior.dimensions import Dimensions


@dataclass(frozen=True, kw_only=True)
class Presentation:
    """How a comparison is shown.

    Attributes:
        title: The report's heading.
        settings: Lines for the report's record of how it was made.
        parameter_names: For a site, a name per element in C order.
        class_names: A name per class.
        target_name: What is predicted.
        target_scale: What the target was divided by before the model saw it.
    """

    title: str = "Comparison of inference methods"
    settings: Mapping[str, str] = field(default_factory=dict)
    parameter_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    class_names: Sequence[str] = ()
    target_name: str = ""
    target_scale: float = 1.0


def labelled_elements(
    dimensions: Dimensions, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Sequence[str]]:
    """`Presentation.parameter_names` for those of these sites that have labels."""
    return {
        site: [dimensions.element(site, index) for index in np.ndindex(shape)]
        for site, shape in shapes.items()
        if any(dimensions.labels_of(site, axis) for axis in range(len(shape)))
    }
