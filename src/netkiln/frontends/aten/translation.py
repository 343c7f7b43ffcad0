"""Turns a functional FX graph of ATen operators into values, node by node."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator, OpOverload

from netkiln import ops
from netkiln.base.dtypes import BOOL, INT64, Array
from netkiln.base.errors import Error
from netkiln.frontends.aten import strides
from netkiln.frontends.aten.complex_numbers import from_pairs, is_complex, part_type
from netkiln.frontends.aten.composites import COMPOSITES
from netkiln.frontends.aten.dtypes import Weak, from_torch, tensor_of
from netkiln.frontends.aten.errors import Missing, SymbolicSize
from netkiln.frontends.aten.registry import lower, supports, weak_arguments
from netkiln.frontends.aten.symbols import SYMBOLIC, Symbols, expression_of
from netkiln.ir import Dim, Needs, Value
from netkiln.ir.node import originating_from
from netkiln.ops.dynamic import checked, provided
from netkiln.ops.fourier import Complex

aten = torch.ops.aten
# PyTorch's devices disagree on the sizes of the vectors that these save, and the table's gradients do not read them.
_UNEVEN = ("_native_batch_norm_legit_no_training", "_embedding_bag", "_embedding_bag_forward_only")
_HINTS = ("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size", "_print")
# The device compiles these arguments in, for speed, but their entries take any number.
_ALSO_WEAK = {aten.pow.Tensor_Scalar: {"exponent"}, aten.roll.default: {"shifts"}}


def array_of(tensor: Tensor) -> Array:
    """A dense copy."""
    if tensor.layout != torch.strided or tensor.is_meta or type(tensor.detach()) is not Tensor:
        raise Missing(f"a weight must be a dense tensor with data, not {type(tensor).__name__} on {tensor.device}")
    dtype = from_torch(tensor.dtype)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copy.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def constant_of(tensor: Tensor) -> Value | Complex:
    if tensor.is_complex():
        return from_pairs(ops.constant(array_of(torch.view_as_real(tensor.resolve_conj()))))
    return ops.constant(array_of(tensor))


def source_name(node: fx.Node) -> str:
    """The name of the node that this one was decomposed from, which is the one that the user has seen."""
    sources = node.meta.get("from_node")
    return str(sources[0].name) if sources else node.name


class Translation:
    """`given` has the values of the tensors' placeholders, and may stand in for nodes. `symbols` knows the rest.

    `storages` gives a placeholder's whole storage and its offset there, if a run can provide them.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        given: Mapping[fx.Node, Any],
        symbols: Symbols,
        storages: Callable[[fx.Node], tuple[Value, Value]] | None = None,
    ) -> None:
        self._module, self.symbols, self.needs = module, symbols, Needs()
        self._memory = strides.Memory(self._look_up, symbols, storages)
        self.results: dict[fx.Node, Any] = dict(given)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                attribute = operator.attrgetter(node.target)(module)
                self.results[node] = constant_of(attribute) if isinstance(attribute, Tensor) else attribute
            elif node.op == "call_function" and node not in given and not self._is_known_number(node):
                self._run(node)

    def __getitem__(self, argument: Any) -> Any:
        """An argument of a node, as the table takes it."""
        return fx.map_arg(argument, self._look_up)

    def operand(self, argument: Any) -> Any:
        """The same, but that an integer which may be beyond any size is exact."""
        example = argument.meta.get("val") if isinstance(argument, fx.Node) else None
        return self.symbols.operand(example) if isinstance(example, SYMBOLIC) else self[argument]

    def _look_up(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        return self.symbols.number(example) if isinstance(example, SYMBOLIC) else self.results.get(node, example)

    def _is_known_number(self, node: fx.Node) -> bool:
        """Its expression tells all, and is translated only if something uses it."""
        example = node.meta.get("val")
        if node.target is aten._local_scalar_dense.default and isinstance(example, torch.SymInt):
            return False  # what PyTorch has concluded of it must be checked
        if isinstance(example, SYMBOLIC):
            return self.symbols.knows(expression_of(example))
        return isinstance(example, int | float)

    def _run(self, node: fx.Node) -> None:
        origin = f"'{source_name(node)}' ({getattr(node.target, '__name__', node.target)})"
        try:
            with originating_from(origin):
                self.results[node] = self._as_declared(self._apply(node), node.meta.get("val"))
        except Error as error:
            raise type(error)(f"node {origin}: {error}") from None

    def _apply(self, node: fx.Node) -> Any:
        op = node.target
        if op is operator.getitem:
            return self[node.args[0]][node.args[1]]
        if isinstance(op, HigherOrderOperator) and op.name() in _CONTROL:
            return _CONTROL[op.name()](self, *self[node.args])
        if not isinstance(op, OpOverload):
            raise Missing(f"netkiln lacks the operator {getattr(op, '__name__', op)}")
        if op.namespace == "aten" and op._opname in _HINTS:
            return None
        if op in (aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default):
            return self._assert(node, *self[node.args])
        given = {**dict(zip((each.name for each in op._schema.arguments), node.args, strict=False)), **node.kwargs}
        if (op in COMPOSITES or op in strides.OPERATORS) and is_complex(self[node.args[0]]):
            raise Missing(f"{op}: it does not take complex numbers")
        if op in COMPOSITES:
            return COMPOSITES[op](*self[node.args], **self[node.kwargs])
        if op in strides.OPERATORS:
            return strides.OPERATORS[op](self._memory, node, self[given])
        if op in strides.OFFSETTING:
            self._memory.learn_offset(node, self[given])
        result = self._lower(op, given, len(node.args))
        return self._with_unused_results(result, node.meta["val"]) if op._opname in _UNEVEN else result

    def _lower(self, op: OpOverload, given: Mapping[str, Any], positional: int) -> Any:
        weak = _ALSO_WEAK.get(op) or weak_arguments(op)
        named = [(name, fx.map_arg(each, self.operand) if name in weak else self[each]) for name, each in given.items()]
        scalars = {each.name for each in op._schema.arguments if "number" in str(each.type)}
        unknown = [(name, each) for name, each in named if name not in weak and supports(op)]
        for name, argument in unknown:
            if any(isinstance(each, Weak) for each in (argument if isinstance(argument, list) else [argument])):
                raise SymbolicSize(f"{op}: its argument '{name}' must be known at compile time")
        try:
            return lower(op, [each for _, each in named[:positional]], dict(named[positional:]))
        except TypeError:  # a size serves as a number in arithmetic, but an entry cannot branch on it
            if name := next((name for name, each in unknown if name in scalars and isinstance(each, Dim)), ""):
                raise SymbolicSize(f"{op}: its argument '{name}' must be known at compile time") from None
            raise

    def _with_unused_results(self, results: Sequence[Value], examples: Sequence[Tensor]) -> list[Value]:
        shapes = [tuple(self.symbols.size(expression_of(size)) for size in example.shape) for example in examples]
        return [
            value if position == 0 or value.rank == 2 else ops.full(shapes[position], 0, value.dtype)
            for position, value in enumerate(results)
        ]

    def _as_declared(self, result: Any, example: Any) -> Any:
        """Learns the sizes that data decides, and gives the others PyTorch's form, so that equal sizes look equal."""
        if isinstance(result, Complex):
            return result.map(lambda part: self._like(part, example))
        if isinstance(example, list | tuple) and isinstance(result, list | tuple):
            return [self._as_declared(*pair) for pair in zip(result, example, strict=True)]
        if (
            isinstance(example, torch.SymInt)
            and isinstance(result, Weak)
            and self.symbols.knows(expression_of(example))
        ):
            holds = ops.equal(tensor_of(result, INT64), tensor_of(self.symbols.operand(example)))
            self._require(holds, f"the model was traced for a number that equals {example}")
        elif isinstance(example, SYMBOLIC):
            self.symbols.bind(expression_of(example), Weak(result) if isinstance(result, Value) else result)
        return self._like(result, example) if isinstance(example, Tensor) and isinstance(result, Value) else result

    def _like(self, value: Value, example: Tensor) -> Value:
        return with_declared_sizes(ops.cast(value, part_type(example.dtype)), example, self.symbols)

    def _assert(self, node: fx.Node, condition: Any, message: str = "an assertion failed") -> None:
        example = getattr(node.args[0], "meta", {}).get("val")
        if isinstance(example, torch.SymBool):
            self.needs.nonnegative(self.symbols.size(expression_of(example)) - 1, message)
            return
        self._require(tensor_of(condition, BOOL), message)

    def _require(self, flag: Value, message: str) -> None:
        self.needs.undecided += provided(flag, flag, message).node.requirements

    def _call(self, module: fx.GraphModule, operands: Sequence[Any]) -> list[Value]:
        given = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        symbols = Symbols(self.symbols)
        for node, operand in given.items():
            if isinstance(example := node.meta.get("val"), SYMBOLIC):  # a loop's counter
                symbols.bind(expression_of(example), Weak(operand) if isinstance(operand, Value) else operand)
        body = Translation(module, given, symbols)
        returned: Any = fx.map_arg(module.graph.output_node().args[0], body.operand)
        returned = returned if isinstance(returned, list | tuple) else [returned]
        # A backward pass gives None for what has no gradient.
        first, *rest = (tensor_of(0 if each is None else each) for each in returned)
        return [checked(first, lambda needs: needs.undecided.extend(body.needs.undecided)), *rest]

    def _cond(self, flag: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Sequence[Any]) -> Any:
        condition = tensor_of(flag, BOOL)
        return ops.cond(condition, lambda: self._call(if_true, operands), lambda: self._call(if_false, operands))

    def _while_loop(self, test: fx.GraphModule, body: fx.GraphModule, first: Sequence[Any], rest: Sequence[Any]) -> Any:
        first = list(map(tensor_of, first))

        def trip(number: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
            following = self._call(body, [*carried, *rest])
            return self._call(test, [*following, *rest])[0], following, []

        return ops.loop(None, first, trip, start=self._call(test, [*first, *rest])[0])[0]

    def _scan(self, body: fx.GraphModule, first: Sequence[Value], rows: Sequence[Value], rest: Sequence[Any]) -> Any:
        def trip(number: Value, *carried: Value) -> tuple[bool, list[Value], list[Value]]:
            results = self._call(body, [*carried, *(ops.gather(each, [number]) for each in rows), *rest])
            return True, results[: len(carried)], results[len(carried) :]

        last, stacks = ops.loop(rows[0].shape[0], first, trip)
        return [*last, *stacks]


_CONTROL: dict[str, Callable[..., Any]] = {
    "cond": Translation._cond,
    "while_loop": Translation._while_loop,
    "scan": Translation._scan,
    "map_impl": lambda self, body, rows, rest: self._scan(body, [], rows, rest),
    "invoke_subgraph": lambda self, body, name, *operands: self._call(body, operands),
}


def with_declared_sizes(value: Value, example: Tensor, symbols: Symbols) -> Value:
    for axis, (size, declared) in enumerate(zip(value.shape, map(expression_of, example.shape), strict=False)):
        symbols.bind(declared, size)
        wanted = symbols.size(declared)
        if wanted != size:
            message = f"an axis has the size {{0}}, where the model was traced for {declared}, which is {{1}}"
            value = ops.narrow(checked(value, partial(Needs.equal, a=size, b=wanted, message=message)), axis, 0, wanted)
    return value


def size_names(examples: Mapping[str, Tensor]) -> dict[str, list[int | str]]:
    """The shapes of inputs, where each expression is named after the first axis that has it."""
    names: dict[Any, str] = {}
    return {
        name: [
            int(size) if size.is_Integer else names.setdefault(size, f"{name}_{axis}")
            for axis, size in enumerate(map(expression_of, example.shape))
        ]
        for name, example in examples.items()
    }


def bind_inputs(inputs: Sequence[tuple[Value, Tensor]], symbols: Symbols) -> list[Value]:
    """Learns the symbols from inputs' shapes, and checks the sizes that follow from others."""
    axes = [
        pair for value, example in inputs for pair in zip(map(expression_of, example.shape), value.shape, strict=False)
    ]  # a complex input has one more, for its parts
    for expression, size in sorted(axes, key=lambda pair: len(pair[0].free_symbols) + bool(pair[0].args)):
        symbols.bind(expression, size)
    return [with_declared_sizes(value, example, symbols) for value, example in inputs]
