"""Running a model on new rows with its statistics of the rows held at their training values."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from bayesuq._errors import UnsupportedModelError
from bayesuq._jaxpr.origins import Origin, called
from bayesuq._jaxpr.rows import Flow, Misaligned, Pair, Place, RowFlow, opened
from bayesuq._model.arguments import Arguments


def with_training_statistics(
    function: Callable[[Arguments], Any],
    training: Arguments,
    arguments: Arguments,
    latents: Collection[str],
) -> Any:
    """`function(arguments)`, with each summary of the rows taken from `function(training)`.

    The two must differ in their number of rows and in nothing else. A summary of one of the
    per-row `latents` is no statistic of the data, and is left alone.
    """
    old = jax.make_jaxpr(function)(training)
    new, result = jax.make_jaxpr(function, return_shape=True)(arguments)
    inputs = (jax.tree.leaves(training), jax.tree.leaves(arguments))
    flows = [
        Flow(frozenset({Origin("argument")} if before.shape != after.shape else ()))
        for before, after in zip(old.in_avals, new.in_avals, strict=True)
    ]
    walk = RowFlow(latents)
    try:
        walk.through((old, new), flows, ())
    except Misaligned:
        raise UnsupportedModelError(
            "The model computes a statistic of its rows, and its operations change with their "
            "number. Compute the statistic outside the model, and pass it in."
        ) from None
    _, leaves = _evaluate((old, new), inputs, (), set(walk.statistics))
    return jax.tree.unflatten(jax.tree.structure(result), leaves)


def _evaluate(programs: Pair, inputs: Pair, place: Place, statistics: set[Place]) -> Pair:
    """Both programs in step. The compiler drops what the first computes in vain."""
    jaxprs, constants = zip(*map(opened, programs), strict=True)
    known = [
        dict(zip([*jaxpr.constvars, *jaxpr.invars], [*fixed, *given], strict=True))
        for jaxpr, fixed, given in zip(jaxprs, constants, inputs, strict=True)
    ]

    def read(atoms: Sequence[Any], index: int) -> Pair:
        old, new = (
            [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in side]
            for side, values in zip(atoms, known, strict=True)
        )
        return old, [old[i] if (*place, index, i) in statistics else v for i, v in enumerate(new)]

    for index, equations in enumerate(zip(jaxprs[0].eqns, jaxprs[1].eqns, strict=True)):
        operands = read([equation.invars for equation in equations], index)
        inside = (*place, index)
        if any(where[: len(inside)] == inside != where[:-1] for where in statistics):
            bodies = (called(equations[0]), called(equations[1]))
            results: Any = _evaluate(bodies, operands, inside, statistics)
        else:
            results = map(_bind, equations, operands)
        for values, equation, found in zip(known, equations, results, strict=True):
            values.update(zip(equation.outvars, found, strict=True))
    return read([jaxpr.outvars for jaxpr in jaxprs], len(jaxprs[0].eqns))


def _bind(equation: Any, operands: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]
