"""A traced program in one plain form, whichever version of JAX traced it.

Steps that nothing reads are dropped. Whatever only calls another program is a step named `call`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend import core

_CALLS = (
    *("jit", "pjit", "closed_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call"),
)


class Misaligned(Exception):
    """Two traces do not hold the same operations."""


@dataclass(eq=False, slots=True)
class Value:
    """An array's type; its `constant`, unless it is computed; and its `twin` in another trace."""

    aval: Any
    constant: Any = None
    twin: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())


@dataclass(eq=False, slots=True)
class Step:
    """One operation.

    Attributes:
        bodies: The programs that it runs: a `while`'s test and then its body, a `cond`'s branches.
        span: Which operands are a loop's carry; or a solve's constants, which the vectors follow.
        twin: The same step in another trace, if the two agree.
    """

    name: str
    operands: list[Value]
    results: list[Value]
    equation: Any
    bodies: tuple["Graph", ...] = ()
    span: range = range(0)
    twin: Any = None

    @property
    def params(self) -> Any:
        return self.equation.params

    @property
    def has_reverse_rule(self) -> bool:
        """Whether it brings its own gradient, as a solver does. It then has no forward one."""
        return "custom_vjp" in self.equation.primitive.name or "CustomVJP" in self.high_level_name

    @property
    def high_level_name(self) -> str:
        is_high = self.equation.primitive.name == "call_hi_primitive"
        return type(*self.params.values()).__name__ if is_high else ""

    def run(self, *operands: Any, **changes: Any) -> list[Any]:
        """Its results on these arrays, with `changes` to its parameters."""
        primitive = self.equation.primitive
        with self.equation.ctx.manager:
            found = primitive.bind(*operands, **primitive.get_bind_params(self.params | changes))
        return list(found) if primitive.multiple_results else [found]


@dataclass(eq=False, slots=True)
class Graph:
    """Steps in order, from `inputs` to `outputs`."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]

    def all_steps(self) -> Iterator[Step]:
        """Those in the bodies of its steps too."""
        for step in self.steps:
            yield step
            for body in step.bodies:
                yield from body.all_steps()

    def constants(self) -> Iterator[Value]:
        """Every constant that it reads, in its steps' bodies too, once for each reading."""
        for step in self.steps:
            yield from (value for value in step.operands if value.constant is not None)
            for body in step.bodies:
                yield from body.constants()
        yield from (value for value in self.outputs if value.constant is not None)


def trace(function: Any, *arguments: Any) -> tuple[Graph, Any]:
    """The graph of `function` on the leaves of `arguments`, and the shapes that it returns."""
    # A fresh function object keeps JAX's own trace cache from serving an edited model.
    program, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    return read_graph(program), shapes


def read_graph(program: Any) -> Graph:
    """From a jaxpr, closed or not."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = {v: Value(v.aval, c) for v, c in zip(jaxpr.constvars, constants, strict=True)}

    def value(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom.aval, atom.val)
        return known.get(atom) or known.setdefault(atom, Value(atom.aval))

    outputs, steps = [*map(value, jaxpr.outvars)], []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(atom in known for atom in equation.outvars):
            operands, results = [*map(value, equation.invars)], [*map(value, equation.outvars)]
            steps.append(_step(equation, operands, results))
    return Graph([*map(value, jaxpr.invars)], steps[::-1], outputs)


def _step(equation: Any, operands: list[Value], results: list[Value]) -> Step:
    name, params, span = equation.primitive.name, equation.params, range(0)
    if name in _CALLS:
        name, bodies = "call", [params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"]]
    elif name == "call_hi_primitive":  # Such as `searchsorted`.
        plain = partial(equation.primitive.to_lojax, **params)
        name, bodies = "call", [jax.make_jaxpr(plain)(*(value.aval for value in operands))]
    elif name == "scan":
        if "num_carry" in params:  # Before JAX 0.12
            first, count = params["num_consts"], params["num_carry"]
        else:
            first, count, _ = map(len, params["ft_in"].unpack())
        bodies, span = [params["jaxpr"]], range(first, first + count)
    elif name == "while":
        bodies = [params["cond_jaxpr"], params["body_jaxpr"]]
        span = range(params["cond_nconsts"] + params["body_nconsts"], len(operands))
    elif name == "cond":
        # Branches for each kind of hardware all compute the same, and the last is the default.
        bodies = params["branches"][-1:] if params.get("branches_platforms") else params["branches"]
    elif name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        name, bodies, span = "solve", [params["jaxprs"].solve], range(first, first + lengths.solve)
    else:
        bodies = [each for each in params.values() if hasattr(each, "eqns")]
    return Step(name, operands, results, equation, tuple(map(read_graph, bodies)), span)


def pair(first: Graph, second: Graph) -> None:
    """Give the values and steps of `first` their twins in `second`, or raise `Misaligned`."""
    _pair_values(first.inputs + first.outputs, second.inputs + second.outputs)
    for step, twin in _zipped(first.steps, second.steps):
        if step.equation.primitive is not twin.equation.primitive:
            raise Misaligned
        _pair_values(step.operands + step.results, twin.operands + twin.results)
        try:
            for bodies in _zipped(step.bodies, twin.bodies):
                pair(*bodies)
            step.twin = twin
        except Misaligned:
            step.twin = None


def _pair_values(first: list[Value], second: list[Value]) -> None:
    for value, twin in _zipped(first, second):
        if (value.constant is None) != (twin.constant is None):
            raise Misaligned
        if len(value.shape) != len(twin.shape):
            raise Misaligned
        value.twin = twin


def _zipped(first: Sequence[Any], second: Sequence[Any]) -> list[tuple[Any, Any]]:
    if len(first) != len(second):
        raise Misaligned
    return list(zip(first, second, strict=True))
