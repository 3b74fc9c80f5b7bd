"""Taking what depends on the data alone out of a loop, which XLA does not do on a CPU."""

from collections.abc import Callable
from typing import Any

import jax

from bayesuq._jaxpr.graph import Graph, Step, Value, trace
from bayesuq._jaxpr.primitives import rule_of

# These cost less inside a fused loop than their results would take to read.
_CHEAP = {"add", "sub", "mul", "neg", "abs", "max", "min", "floor", "select_n", "iota"}
_CHEAP |= {"and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "is_finite"}
_CHEAP |= {"convert_element_type", "stop_gradient"}


def hoisted(function: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """`function` of one pytree, with its costly steps that do not read that done here, once.

    Call it while tracing, before the loop. The result must not be differentiated.
    """
    graph, shapes = trace(function, example)
    steps: list[tuple[Step, list[Value], list[Value]]] = []
    outputs = _inline(graph, graph.inputs, steps)
    varying, early = set(graph.inputs), set[Value]()
    for step, operands, results in steps:
        if step.equation.effects or not varying.isdisjoint(operands):
            varying.update(results)
        elif step.name not in _CHEAP and rule_of(step).kind != "moves":
            early.update(results)
    known = _evaluate(steps, {}, [v for *_, results in steps for v in results if v in early])

    def rest(given: Any) -> Any:
        values = {value: known[value] for value in early} | dict(
            zip(graph.inputs, jax.tree.leaves(given), strict=True)
        )
        values = _evaluate(steps, values, outputs)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), [values.get(v, v.constant) for v in outputs]
        )

    return rest


def _inline(graph: Graph, inputs: list[Value], steps: list[Any]) -> list[Value]:
    """Append the graph's steps, each with its own operands and results, and return its outputs."""
    own = dict(zip(graph.inputs, inputs, strict=True))
    for step in graph.steps:
        operands = [own.get(value, value) for value in step.operands]
        if step.name == "call":
            results = _inline(step.bodies[0], operands, steps)
        else:
            results = [Value(value.aval) for value in step.results]
            steps.append((step, operands, results))
        own.update(zip(step.results, results, strict=True))
    return [own.get(value, value) for value in graph.outputs]


def _evaluate(steps: list[Any], values: dict[Value, Any], wanted: list[Value]) -> dict[Value, Any]:
    needed, chosen = set(wanted) - values.keys(), []
    for step, operands, results in reversed(steps):
        if not needed.isdisjoint(results):
            needed.update(value for value in operands if value not in values)
            chosen.append((step, operands, results))
    for step, operands, results in reversed(chosen):
        found = step.run(*(values.get(value, value.constant) for value in operands))
        values.update(zip(results, found, strict=True))
    return values
