"""A model without the masks on its discrete latents."""

from dataclasses import dataclass, replace
from typing import Any

from numpyro import handlers

from bayesuq._families.wrappers import unwrap
from bayesuq._model.arguments import Model
from bayesuq._model.bound import BoundModel, bind
from bayesuq._model.sites import Message


@dataclass(frozen=True, eq=False)
class _Unmasked:
    __wrapped__: Model
    names: tuple[str, ...]

    def __call__(self, *args: Any, **keywords: Any) -> None:
        # Of all handlers, only `substitute` and `condition` see the statements inside `scan`.
        with handlers.substitute(substitute_fn=self._unmask):
            self.__wrapped__(*args, **keywords)

    def _unmask(self, message: Message) -> None:
        if message["type"] == "sample" and message["name"] in self.names:
            family, mask = unwrap(message["fn"])
            # Under `mask(False)`, another site gives the value its density.
            if not isinstance(mask, bool):
                message["fn"] = family.to_event(message["fn"].event_dim)


def unmasked_classes(bound: BoundModel) -> BoundModel:
    """It has the model's own fingerprint if there are no such masks."""
    function = _Unmasked(bound.source.function, bound.structure.discrete)
    return bind(replace(bound.source, function=function))
