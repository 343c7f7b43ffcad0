"""The table of converters, against ONNX's schemas and the docs."""

import pytest
from onnx import defs, helper

from netkiln.base.errors import UnsupportedError
from netkiln.frontends.onnx.library import NEWEST_OPSET
from netkiln.frontends.onnx.registry import CONVERTERS, MICROSOFT, find_converter
from scripts.operator_table import OLDEST_OPSET, PAGE, page

# Later versions renamed this choice, and the converter takes both names.
RENAMED = {"bilinear": "linear"}


def test_the_table_in_the_docs_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `python -m scripts.operator_table`"


def test_the_newest_opset_is_onnxs():
    assert defs.onnx_opset_version() == NEWEST_OPSET


@pytest.mark.parametrize("op_type", sorted(name for domain, name in CONVERTERS if not domain))
def test_every_version_has_its_attributes_and_their_defaults(op_type):
    for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
        if not defs.has(op_type, opset) or (schema := defs.get_schema(op_type, opset)).deprecated:
            continue
        parameters = find_converter("", op_type, opset).signature.parameters
        for name, attribute in schema.attributes.items():
            assert name in parameters, f"opset {opset}"
            if attribute.default_value.name and parameters[name].default is not None:
                default = helper.get_attribute_value(attribute.default_value)
                expected = default.decode() if isinstance(default, bytes) else pytest.approx(default)
                assert parameters[name].default in (expected, RENAMED.get(str(expected))), f"'{name}' in opset {opset}"


@pytest.mark.parametrize(
    ("domain", "op_type"),
    [("", "ConvInteger"), ("", "LSTM"), ("", "MaxPool"), (MICROSOFT, "NhwcMaxPool"), (MICROSOFT, "QLinearConv")],
)
def test_an_operator_that_passes_its_attributes_on_refuses_an_unknown_one(domain, op_type):
    with pytest.raises(UnsupportedError, match="the attribute 'fast' is not supported"):
        find_converter(domain, op_type, NEWEST_OPSET)([], {"fast": 1}, {})
