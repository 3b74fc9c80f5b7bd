"""The methods by name."""

import difflib
from importlib import import_module

from bayesuq._errors import DataError
from bayesuq._methods.base import Method

# Each lives in the module of its name, which is imported only if it is asked for.
METHODS = {
    "nuts": "NUTS",
    "hmc": "HMC",
    "mclmc": "MCLMC",
    "smc": "SMC",
    "sgld": "SGLD",
    "sghmc": "SGHMC",
    "cyclical_sghmc": "CyclicalSGHMC",
    "mean_field": "MeanField",
    "full_rank": "FullRank",
    "svi": "SVI",
    "pathfinder": "Pathfinder",
    "laplace": "Laplace",
    "nested_laplace": "NestedLaplace",
    "laplace_mixture": "LaplaceMixture",
    "sample_then_optimize": "SampleThenOptimize",
    "deep_ensemble": "DeepEnsemble",
    "swag": "SWAG",
    "mc_dropout": "MCDropout",
    "bootstrap": "Bootstrap",
    "map": "MAP",
    "mle": "MLE",
    "prior": "Prior",
    "auto": "Auto",
}


def resolve_method(method: str | Method | type[Method]) -> Method:
    """A method from its name or class, with its defaults, or as it is."""
    if isinstance(method, Method):
        return method
    if isinstance(method, type) and issubclass(method, Method):
        return method()
    name = str(method).strip().lower().replace("-", "_")
    if name not in METHODS:
        hint = "".join(f" Did you mean {m!r}?" for m in difflib.get_close_matches(name, METHODS, 1))
        raise DataError(f"There is no method {method!r}.{hint} The methods: {', '.join(METHODS)}.")
    return getattr(import_module(f"bayesuq._methods.{name}"), METHODS[name])()
