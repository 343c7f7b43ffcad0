"""Takes strings and dictionaries out of a model, and leaves them to its `Edges`.

Each string becomes a number, which serves as well for moving, comparing and looking up. What would read the text itself
is refused.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from netkiln.base.errors import ModelError, UnsupportedError
from netkiln.formats.edges import Edges, as_text
from netkiln.frontends.onnx.structure import describe, names_read_by, running_order

_ML = "ai.onnx.ml"
_MOVERS = {
    *("ArrayFeatureExtractor", "Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"),
    *("Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"),
    *("Optional", "OptionalGetElement"),
}
_READERS = {"Equal", "LabelEncoder", "OneHotEncoder", "OptionalHasElement", "SequenceLength", "Shape", "Size"}
# Attributes of strings, and their twins for numbers.
_OF_INPUTS = {"keys_strings": "keys_int64s", "cats_strings": "cats_int64s", "keys_tensor": "keys_tensor"}
_OF_RESULTS = {
    "classlabels_strings": "classlabels_ints",
    "values_strings": "values_int64s",
    "values_tensor": "values_tensor",
    "value": "value",
    "value_string": "value_int",
    "value_strings": "value_ints",
}


def without_strings(model: ModelProto, wanted: Sequence[str]) -> tuple[ModelProto, Edges]:
    """A copy, if anything has to change. `wanted` are the outputs."""
    graph = model.graph
    types = [*(each.type.tensor_type.elem_type for each in graph.input), *(x.data_type for x in graph.initializer)]
    is_plain = not any(each.type.tensor_type.elem_type == TensorProto.STRING for each in graph.output)
    if is_plain and TensorProto.STRING not in types and not any(node.domain == _ML for node in graph.node):
        return model, Edges()
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy, _Numbering(copy, wanted).edges


class _Numbering:
    def __init__(self, model: ModelProto, wanted: Sequence[str]) -> None:
        graph, self.edges, self.numbers = model.graph, Edges(), dict[str, int]()
        self.inputs = {info.name: info for info in graph.input}
        self.strings: set[str] = set()  # the names of values
        self.maps: dict[str, list[Any]] = {}  # likewise, with their keys
        for info in graph.input:
            if info.type.tensor_type.elem_type == TensorProto.STRING:
                info.type.tensor_type.elem_type = TensorProto.INT64
                self.edges.string_inputs.append(info.name)
        self.strings.update(self.edges.string_inputs, (x.name for x in graph.initializer if self.number_tensor(x)))
        for node in running_order(graph.node, [*self.inputs, *(each.name for each in graph.initializer)], wanted):
            self.visit(node)
        self.edges.strings = list(self.numbers)
        self.edges.string_outputs = [name for name in wanted if name in self.strings]
        self.edges.map_outputs = {name: self.maps[name] for name in wanted if name in self.maps}

    def number(self, strings: Iterable[bytes]) -> list[int]:
        return [self.numbers.setdefault(as_text(each), len(self.numbers)) for each in strings]

    def number_tensor(self, tensor: TensorProto) -> bool:
        """Whether it held strings."""
        if tensor.data_type != TensorProto.STRING:
            return False
        numbers = np.array(self.number(tensor.string_data), np.int64)
        if numbers.size != np.prod(tensor.dims):
            raise ModelError(f"the strings of tensor '{tensor.name}' do not fill its shape")
        tensor.CopyFrom(numpy_helper.from_array(numbers.reshape(tensor.dims), tensor.name))
        return True

    def visit(self, node: NodeProto) -> None:
        read, attributes = names_read_by(node), {each.name: each for each in node.attribute}
        takes_strings = not self.strings.isdisjoint(read)
        if not self.maps.keys().isdisjoint(read):
            if node.op_type != "Identity":
                raise UnsupportedError(f"node {describe(node)}: it reads dictionaries, which can only be outputs")
            self.maps[node.output[0]] = self.maps[node.input[0]]
        elif node.domain == _ML and node.op_type in ("ZipMap", "DictVectorizer") and node.input:
            self.visit_map(node, [key for each in node.attribute for key in (*map(as_text, each.strings), *each.ints)])
        elif (
            node.op_type == "Cast" and takes_strings and attributes.get("to", AttributeProto()).i == TensorProto.STRING
        ):
            _become(node, "Identity")
        elif node.domain == _ML and (node.op_type == "CategoryMapper" or "classes_strings" in attributes):
            _as_label_encoder(node, attributes, takes_strings)
        if takes_strings and node.op_type not in _MOVERS and node.op_type not in _READERS:
            raise UnsupportedError(f"node {describe(node)}: it works on the text of strings, which is not supported")
        if node.op_type in ("Concat", "Equal") and takes_strings and not self.strings.issuperset(node.input):
            raise ModelError(f"node {describe(node)}: it mixes strings with numbers")
        if node.op_type == "Constant" or node.domain == _ML:
            self.number_attributes(node, takes_strings)
        if takes_strings and node.op_type in _MOVERS:
            self.strings.update(node.output)

    def visit_map(self, node: NodeProto, keys: list[Any]) -> None:
        if node.op_type == "ZipMap":
            self.maps[node.output[0]] = keys
        else:
            info = self.inputs.get(node.input[0], ValueInfoProto())
            element = info.type.map_type.value_type.tensor_type.elem_type
            if element in (TensorProto.UNDEFINED, TensorProto.STRING):
                raise UnsupportedError(f"node {describe(node)}: it must read an input that maps to numbers")
            info.type.CopyFrom(helper.make_tensor_type_proto(element, [None, len(keys)]))
            self.edges.map_inputs[info.name] = keys
        _become(node, "Identity")

    def number_attributes(self, node: NodeProto, takes_strings: bool) -> None:
        twins = _OF_INPUTS | _OF_RESULTS
        twins |= {"classlabels_strings": "classlabels_int64s"} if node.op_type == "TreeEnsembleClassifier" else {}
        attributes, numbered = {each.name: each for each in node.attribute}, set()
        for name in [each for each in twins if each in attributes]:
            given = attributes[name]
            if given.type in (AttributeProto.STRING, AttributeProto.STRINGS):
                del attributes[name]
                if given.type == AttributeProto.STRINGS and not given.strings:
                    continue
                numbers = self.number(given.strings) or self.number([given.s])[0]
                attributes[twins[name]] = helper.make_attribute(twins[name], numbers)
            elif not self.number_tensor(given.t):
                continue
            numbered.add(name)
        if node.op_type in _READERS and takes_strings == numbered.isdisjoint(_OF_INPUTS):
            raise ModelError(f"node {describe(node)}: its input and its keys are not both strings, or both numbers")
        default = attributes.pop("default_string", AttributeProto(s=b"_Unused"))
        if not numbered.isdisjoint(_OF_RESULTS):
            self.strings.update(node.output[:1])
            if node.op_type == "LabelEncoder":
                attributes["default_int64"] = helper.make_attribute("default_int64", self.number([default.s])[0])
                self.number_tensor(attributes.get("default_tensor", AttributeProto()).t)
        for position in reversed(range(len(node.attribute))):  # in place, since a forest's others are large
            if attributes.get(node.attribute[position].name) is not node.attribute[position]:
                del node.attribute[position]
        kept = {each.name for each in node.attribute}
        node.attribute.extend(each for name, each in attributes.items() if name not in kept)


def _become(node: NodeProto, op_type: str, domain: str = "", **attributes: Any) -> None:
    node.op_type, node.domain = op_type, domain
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())


def _as_label_encoder(node: NodeProto, given: dict[str, AttributeProto], takes_strings: bool) -> None:
    """CategoryMapper and the first LabelEncoder map either way, as their input's type says."""
    values = {name: helper.get_attribute_value(each) for name, each in given.items()}
    strings = values.get("cats_strings") or values.get("classes_strings")
    if not strings:
        raise ModelError(f"node {describe(node)}: it has no categories")
    numbers = values.get("cats_int64s") or list(range(len(strings)))
    keys = {"keys_strings": strings} if takes_strings else {"keys_int64s": numbers}
    results = {"values_int64s": numbers} if takes_strings else {"values_strings": strings}
    defaults = {name: value for name, value in values.items() if name.startswith("default_")}
    _become(node, "LabelEncoder", _ML, **keys, **results, **defaults)
