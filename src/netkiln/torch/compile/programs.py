"""Compiles one of `torch.compile`'s graphs, and calls it on tensors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from netkiln import ops
from netkiln.base.dtypes import INT64, UINT8, Array, DType
from netkiln.base.lazy import remember
from netkiln.frontends.aten.complex_numbers import from_pairs
from netkiln.frontends.aten.dtypes import Weak, from_torch, tensor_of
from netkiln.frontends.aten.errors import Invalid, Missing, SymbolicSize
from netkiln.frontends.aten.expressions import Expression
from netkiln.frontends.aten.strides import OPERATORS, base_of, has_own_storage, storage_order, viewed_by
from netkiln.frontends.aten.symbols import SIZE_BITS, SYMBOLIC, Symbols, expression_of
from netkiln.frontends.aten.translation import Translation, bind_inputs, size_names
from netkiln.ir import Graph, Symbol, Value, dim
from netkiln.ops.weights import unpack_panels
from netkiln.torch.cache import artifact_for
from netkiln.torch.compile.matrices import Matrix
from netkiln.torch.launch import Kernel, Launch, draws, load, stored_input, stored_output
from netkiln.torch.layouts import Ints
from netkiln.torch.memory import CPU
from netkiln.torch.panels import packed_shape, panels_of
from netkiln.torch.tensors import own_device

MOST_SHAPES = 256
_NUMBER_TYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def _order_of(example: Any) -> Ints:
    return (storage_order(example) or tuple(range(example.ndim))) if isinstance(example, Tensor) else ()


def kind_of_integer(number: int) -> int:
    """A program serves integers of one kind: sizes, their negations, or those that are too large to be either."""
    return 0 if abs(number) >> SIZE_BITS else -1 if number < 0 else 1


def _is_left_to_python(node: fx.Node) -> bool:
    if isinstance(node.meta.get("val"), SYMBOLIC):
        return (
            node.op == "call_function"
            and not isinstance(node.target, OpOverload)
            and node.target is not operator.getitem
        )
    if node.target in OPERATORS and (base := base_of(node)).op != "placeholder" and not has_own_storage(base):
        return False  # the graph's results are dense, so the memory that it reads is only in the graph
    return viewed_by(node) is not None


class Ending:
    """The views and the arithmetic on numbers that a graph ends in.

    PyTorch makes the views, so they copy nothing and share memory as they do in eager.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        output, views = module.graph.output_node(), set[fx.Node]()
        needed, pending = dict[fx.Node, None](), list(output.all_input_nodes)
        while pending:
            node = pending.pop()
            if _is_left_to_python(node):
                pending += [] if node in views else node.all_input_nodes
                views.add(node)
            elif node.op != "placeholder":
                needed[node] = None
        self.computed = list(needed)
        graph, sources = fx.Graph(), [*module.graph.find_nodes(op="placeholder"), *self.computed]
        copies = {node: graph.placeholder(node.name) for node in sources}
        for node in module.graph.nodes:
            if node in views or node is output:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.set_codegen(fx.graph.CodeGen())
        self.finish = fx.GraphModule(torch.nn.Module(), graph).forward  # takes the inputs, then what was computed


class Program:
    """Native code for the nodes `wanted`, given `arguments` like these. `constants` stand in for some, by position.

    The `matrices` are read from the panels that all programs share.
    With `fixed`, it serves only these sizes. Otherwise it serves all those whose integers are of the same kinds.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        wanted: Sequence[fx.Node],
        arguments: Sequence[Any],
        constants: Mapping[int, Array],
        matrices: Mapping[fx.Node, Matrix],
        fixed: bool,
    ) -> None:
        self._matrices = matrices
        self._integers: list[tuple[int, Value]] = []
        self._tensors: list[tuple[int, Value]] = []
        self._permutations: dict[int, Ints] = {}
        self._derived: list[Callable[[Sequence[Any]], Tensor]] = []  # inputs that are made from the arguments
        self._known: dict[Expression, int] = {}  # the positions of the arguments that are integer symbols
        self._count = len(arguments)
        translation = self._translate(module, arguments, constants, fixed)
        examples = [node.meta.get("val") for node in wanted]
        stored = [stored_output(translation.operand(node), _order_of(node.meta.get("val"))) for node in wanted]
        outputs = {str(position): value for position, (value, _) in enumerate(stored)}
        inputs = [value for _, value in (*self._integers, *self._tensors)]
        graph = Graph(inputs, outputs, _requirements=translation.needs.undecided)
        self._kernel = Kernel(
            load(artifact_for(graph)) if outputs or graph.requirements else None,
            len(self._integers),
            tuple(value.shape for value in inputs),
            tuple(result for _, result in stored),
            draws(graph),
        )
        self._devices = [each.device if isinstance(each, Tensor) else None for each in examples]
        self._device = next((each for each in self._devices if each and each.type != "cpu"), CPU)
        self._conjugates = [n for n, _ in self._tensors if n < self._count and arguments[n].is_complex()]
        self._varying = [(n, v) for n, v in self._tensors if not v.type.is_static]
        self._launches: dict[tuple[Any, ...], tuple[Launch, list[Any]]] = {}

    def _translate(
        self, module: fx.GraphModule, arguments: Sequence[Any], constants: Mapping[int, Array], fixed: bool
    ) -> Translation:
        nodes = module.graph.find_nodes(op="placeholder")
        symbols = Symbols(supply=functools.partial(self._supply_integer, arguments if fixed else None))
        examples = [node.meta.get("val") for node in nodes]
        integers = [(expression_of(each), n) for n, each in enumerate(examples) if isinstance(each, torch.SymInt)]
        self._known = {expression: position for expression, position in integers if expression.is_Symbol}
        given: dict[fx.Node, Any] = {nodes[position]: ops.constant(array) for position, array in constants.items()}
        tensors = {
            position: example
            for position, (node, example) in enumerate(zip(nodes, examples, strict=True))
            if isinstance(example, Tensor) and position not in constants and (node.users or has_free_symbols(example))
        }
        shapes = size_names({nodes[position].name: example for position, example in tensors.items()})
        views = []
        for position, example in tensors.items():
            _check_device(arguments[position])
            shape, order = arguments[position].shape if fixed else shapes[nodes[position].name], _order_of(example)
            stored = stored_input(nodes[position].name, [shape[axis] for axis in order], example.dtype)
            self._tensors.append((position, stored))
            if order != tuple(sorted(order)):
                self._permutations[position] = order
            views.append(
                (
                    ops.transpose(stored, [*map(order.index, range(len(order))), *range(len(order), stored.rank)]),
                    example,
                )
            )
        plain = {expression_of(size) for example in tensors.values() for size in example.shape}
        for position, (node, example, number) in enumerate(zip(nodes, examples, arguments, strict=True)):
            if (
                isinstance(example, torch.SymInt)
                and expression_of(example).is_Symbol
                and expression_of(example) not in plain
            ):
                self._declare_integer(position, node.name, expression_of(example), number, fixed, symbols)
        for (position, example), value in zip(tensors.items(), bind_inputs(views, symbols), strict=True):
            given[nodes[position]] = from_pairs(value) if example.is_complex() else value
        given |= {node: self._supply_panels(node, matrix, arguments) for node, matrix in self._matrices.items()}
        for position, (node, example, number) in enumerate(zip(nodes, examples, arguments, strict=True)):
            if isinstance(example, torch.SymInt):
                self._declare_integer(position, node.name, expression_of(example), number, fixed, symbols)
            elif type(example) in _NUMBER_TYPES and not symbols.knows(expression_of(example)):
                dtype = _NUMBER_TYPES[type(example)]
                value = self._derive([], from_torch(dtype), functools.partial(_number_at, position, dtype))
                symbols.bind(expression_of(example), Weak(value))
        return Translation(module, given, symbols, lambda node: self._supply_storage(node, nodes.index(node)))

    def _derive(self, shape: Sequence[int | str], dtype: DType, make: Callable[[Sequence[Any]], Tensor]) -> Value:
        position = self._count + len(self._derived)
        self._derived.append(make)
        self._tensors.append((position, ops.placeholder(f"derived {position}", shape, dtype)))
        return self._tensors[-1][1]

    def _supply_panels(self, node: fx.Node, matrix: Matrix, arguments: Sequence[Any]) -> Value:
        position, form = matrix.position, (matrix.is_transposed, matrix.dtype)
        shape = packed_shape(tuple(arguments[position].shape), *form)
        panels = self._derive(shape, from_torch(matrix.dtype), lambda arguments: panels_of(arguments[position], *form))
        depth, columns = map(int, node.meta["val"].shape)
        return unpack_panels(panels, depth=depth, columns=columns)

    def _supply_storage(self, node: fx.Node, position: int) -> tuple[Value, Value]:
        """PyTorch does not trace again for an input at another offset."""
        dtype = from_torch(node.meta["val"].dtype)
        return (
            self._derive([f"{node.name}_storage"], dtype, lambda arguments: _whole_storage(arguments[position])),
            self._derive([], INT64, lambda arguments: torch.tensor(arguments[position].storage_offset(), device="cpu")),
        )

    def _supply_integer(self, fixed: Sequence[Any] | None, expression: Expression) -> Value | None:
        """Python's integers do not overflow, so what follows from the arguments alone is computed with them."""
        symbols = list(expression.free_symbols)
        if not self._known.keys() >= set(symbols):
            return None
        positions = [self._known[symbol] for symbol in symbols]

        @functools.lru_cache(MOST_SHAPES)
        def evaluate(*numbers: int) -> int:
            result = expression.xreplace(dict(zip(symbols, map(sympy.Integer, numbers), strict=True)))
            whole = int(result if isinstance(result, sympy.Expr) else bool(result))
            if not -(2**63) <= whole < 2**64:
                raise Invalid(f"the number {whole} does not fit 64 bits")
            return whole

        def make(arguments: Sequence[Any]) -> Tensor:
            if (whole := evaluate(*(arguments[n] for n in positions))) >= 2**63:
                raise SymbolicSize(f"the number {whole} fits only uint64, and so must be known at compile time")
            return torch.tensor(whole, device="cpu")

        return tensor_of(evaluate(*(fixed[n] for n in positions))) if fixed else self._derive([], INT64, make)

    def _declare_integer(
        self, position: int, name: str, expression: Any, number: int, fixed: bool, symbols: Symbols
    ) -> None:
        """Unless it is large, it becomes the length of an input that is never read."""
        if symbols.knows(expression):
            return
        sign = kind_of_integer(number)
        if not sign and expression.is_Symbol:
            symbols.bind(expression, None)
        elif fixed:
            symbols.bind(expression, number)
        else:
            self._integers.append((position, ops.placeholder(name, [f"|{name}|"], UINT8)))
            symbols.bind(expression, self._integers[-1][1].size * (-1 if number < 0 else 1))

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        operands: list[Any] = [*arguments, *(derive(arguments) for derive in self._derived)]
        for position in self._conjugates:
            operands[position] = operands[position].resolve_conj()
        for position, order in self._permutations.items():
            operands[position] = operands[position].permute(order)
        key = (*(operands[n] for n, _ in self._integers), *(operands[n].shape for n, _ in self._varying))
        launch, blanks = self._launches.get(key) or remember(self._launches, key, self._plan(operands), MOST_SHAPES)
        dense = [operands[position].contiguous() for position, _ in self._tensors]
        addresses = [tensor.const_data_ptr() for tensor in dense]
        generator = torch.default_generator if self._device.type == "cpu" else None
        results = launch.compute(addresses, blanks, generator)
        if not launch.is_sized:
            results = [each.to(device or "cpu") for each, device in zip(results, self._devices, strict=True)]
        return [each if device else each.item() for each, device in zip(results, self._devices, strict=True)]

    def _plan(self, operands: Sequence[Any]) -> tuple[Launch, list[Any]]:
        shapes: list[tuple[Value, Ints]] = [(value, (abs(operands[position]),)) for position, value in self._integers]
        shapes += [(value, (*operands[position].shape, 2)[: value.rank]) for position, value in self._tensors]
        sizes: dict[Symbol, int] = {}
        for value, shape in shapes:
            for declared, size in zip(value.shape, shape, strict=True):
                symbol = dim.as_symbol(declared)
                if size != (sizes.setdefault(symbol, size) if symbol else declared):
                    raise Invalid(f"'{value.name}' has the shape {shape}, but the graph was traced for {value.type}")
        launch = Launch(self._kernel, sizes, self._device)
        if not launch.is_sized:
            return launch, []
        pairs = zip(launch.outputs, self._devices, strict=True)
        return launch, [launch.blank_for(result, shape or (), device or CPU) for (result, shape), device in pairs]


def _number_at(position: int, dtype: torch.dtype, arguments: Sequence[Any]) -> Tensor:
    return torch.tensor(arguments[position], dtype=dtype, device="cpu")


def _whole_storage(x: Tensor) -> Tensor:
    return x.detach().as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


def _check_device(tensor: Tensor) -> None:
    if not tensor.is_cpu and tensor.device != own_device():
        raise Missing(f"netkiln runs on the CPU and on its own device, not on {tensor.device}")
