"""The parser of request bodies gives the right tensors or a ServeError, and nothing else."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from netkiln.serve.http.reading import read_raw_request, read_request
from netkiln.serve.messages import ServeError, datatype_of, dtype_of
from netkiln.serve.protocol.tensors import to_bytes
from netkiln.serve.signature import Port, Signature
from tests.serve.transports.servers import DATATYPES, json_request

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
TENSORS = arrays.arrays(
    st.sampled_from([dtype_of(name) for name in DATATYPES if name not in ("BYTES", "BF16")]), SHAPES
)
EDGES = st.sampled_from([0, 1, 2, -1, 255, 2**31, 2**63, 2**64, 10**400, 1e39, 3.4e38, "\ud800"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | EDGES | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)
RESERVED = ["binary_data_size", "binary_data", "classification", "sequence_id", "sequence_end", "timeout", "own"]
PARAMETERS = st.dictionaries(st.sampled_from(RESERVED), EDGES | ANYTHING, max_size=2) | ANYTHING
ENTRIES = st.lists(
    st.fixed_dictionaries(
        {
            "name": st.sampled_from("xy"),
            "datatype": st.sampled_from(DATATYPES),
            "shape": st.just([1]) | st.lists(EDGES),
        },
        optional={"data": st.lists(EDGES | ANYTHING, max_size=2) | ANYTHING, "parameters": PARAMETERS},
    )
    | ANYTHING,
    max_size=2,
)
DOCUMENTS = st.fixed_dictionaries(
    {"inputs": ENTRIES}, optional={"outputs": ENTRIES, "parameters": PARAMETERS, "id": ANYTHING}
)


def read(body, header_length=None):
    return read_request("model", "", body, header_length)[0].inputs["x"]


def binary_request(datatype, shape, data):
    entry = {"name": "x", "datatype": datatype, "shape": shape, "parameters": {"binary_data_size": len(data)}}
    header = json.dumps({"inputs": [entry]}).encode()
    return header + data, len(header)


@given(TENSORS)
def test_a_tensor_is_read_as_it_was_written(x):
    datatype = datatype_of(x.dtype)
    for request in [
        (json_request(x.ravel().tolist(), datatype, x.shape),),
        (json_request(np.atleast_1d(x).tolist(), datatype, x.shape),),
        binary_request(datatype, x.shape, to_bytes(x)),
    ]:
        np.testing.assert_array_equal(read(*request), x, strict=True)


@settings(max_examples=400)
@given(DOCUMENTS, st.binary(max_size=8) | st.just(b""))
def test_any_document_is_read_or_refused(document, tail):
    header = json.dumps(document).encode()
    with suppress(ServeError):
        read_request("model", "", header + tail, len(header))


@given(st.sampled_from(DATATYPES), SHAPES, st.binary(max_size=12), st.integers(0, 120), st.binary(max_size=3))
def test_any_bytes_are_read_or_refused(datatype, shape, data, place, damage):
    body, header_length = binary_request(datatype, shape, data)
    with suppress(ServeError):
        read_request("model", "", body[:place] + damage + body[place + len(damage) :], header_length)
    with suppress(ServeError):
        read_raw_request("model", "", data, Signature("model", 0, {"x": Port(dtype_of(datatype), (-1, *shape))}, {}))


REFUSALS = [
    (json_request([1, 300, 2], "INT8"), "input 'x': 300 is out of range for INT8"),
    (json_request([-1], "UINT64"), "-1 is out of range"),
    (json_request([2**64], "UINT64"), "out of range"),
    (json_request([-(2**63) - 1], "INT64"), "out of range"),
    (json_request([1e39]), "out of range for FP32"),
    (json_request([70000], "FP16"), "out of range for FP16"),
    (json_request([3.4e38], "BF16"), "out of range for BF16"),
    (json_request([np.nan, 7], "FP64").replace(b"7", b"1e999"), "out of range"),
    (json_request([1.5], "INT32"), "1.5 is not a value of INT32"),
    (json_request(["1"]), "'1' is not a value of FP32"),
    (json_request([None]), "null is not a value"),
    (json_request([True], "INT8"), "not a value"),
    (json_request([2], "BOOL"), "not a value"),
    (json_request([1], shape=[2**20, 2**20]), "it has 1 values"),
    (json_request([], shape=[0, 2**62, 2**62]), "too large"),
    (json_request([1], shape=[1] * 17), "17 axes"),
    (json_request([1], shape=[True]), "whole numbers"),
    (json_request([[1], [2, 3]], shape=[3]), "different lengths"),
    (json_request([7]).replace(b"7", b"[" * 99 + b"]" * 99), "nested"),
    (b"[" * 100_000, "not valid JSON"),
    (b"[" * 100_000 + b"NaN", "nested too deeply"),
    (json_request([1], parameters={"sequence_id": -1}), "sequence_id"),
    (json_request([1], parameters={"own": [1]}), "'own' must be"),
    (json_request([1], outputs=[{"name": "y", "parameters": {"shared_memory_region": "a"}}]), "needs both"),
    (b"{}", "'inputs' is missing"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_refusal_names_its_cause(body, cause):
    with pytest.raises(ServeError, match=cause):
        read(body)


@pytest.mark.parametrize("data", [b"\xff\xff\xff\xffab", b"\1\0\0\0ab", b"\0\0", b""])
def test_the_lengths_in_bytes_data_must_add_up(data):
    with pytest.raises(ServeError, match="BYTES elements"):
        read(*binary_request("BYTES", [1], data))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_whole_floats_and_nulls_are_accepted(encoding):
    body = json_request([3.0], "INT32", id=None, outputs=None, parameters={"priority": None})
    assert read(body.decode().encode(encoding)).tolist() == [3]
