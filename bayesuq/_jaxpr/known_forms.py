"""A test, on the JAX at hand, that traces still show what the analyses look for by name.

An unknown primitive gets the most cautious answer, but a renamed one would hide an index, a test
for NaN or a callback from the checks that wait for it.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from bayesuq._errors import UnsupportedModelError
from bayesuq._jaxpr.graph import read_graph
from bayesuq._jaxpr.tags import TAG, tagged

_EXPECTED = {
    *("call", "scan", "while", "cond", "gather", "dynamic_slice", "scatter-add", "iota", "ne"),
    *("is_finite", "select_n", "dot_general", "conv_general_dilated", "cholesky", "tanh"),
    *("pure_callback", TAG),
}


def _sample_of_everything(x: Any, index: Any) -> Any:
    lax, square = jax.lax, x[:, None] * x
    return (
        lax.scan(lambda carry, each: (carry + each, carry), x[0], x),
        lax.while_loop(lambda each: each < 1, lax.tanh, x[0]),
        lax.cond(x[0] > 0, jax.jit(lax.neg), lax.abs, x),
        (x[index], x[index[0]], x.at[index].add(x), lax.iota(int, 2)),
        (jnp.isnan(x), jnp.isfinite(x), square @ x, lax.linalg.cholesky(square)),
        lax.conv(square[None], square[None], (1,), "VALID"),
        jax.pure_callback(abs, x, tagged(x, "tag")),
    )


@cache
def _traced_sample(*switches: Any) -> Any:
    examples = (jax.ShapeDtypeStruct((2,), kind) for kind in ("float32", "int32"))
    return jax.make_jaxpr(lambda *given: _sample_of_everything(*given))(*examples)


def require_known_forms() -> None:
    """Refuse a JAX whose traces the analyses would misread. Call it while tracing."""
    graph = read_graph(_traced_sample(getattr(jax.config, "jax_scan3", False)))
    if lost := sorted(_EXPECTED - {step.name for step in graph.all_steps()}):
        raise UnsupportedModelError(
            f"JAX {jax.__version__}, as it is set up, no longer records {', '.join(lost)} under "
            "that name, so bayesuq cannot check the model. Switch off JAX's experimental "
            "settings, upgrade bayesuq, or install an earlier JAX."
        )
