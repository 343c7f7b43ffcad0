"""The bodies of inference requests, over HTTP and gRPC. A model that echoes its inputs answers those that are read."""

import json
import struct
import zlib

from google.protobuf import json_format
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from fuzz.targets import join, mode_of, split
from netkiln.base import dtypes
from netkiln.base.errors import InputError
from netkiln.serve.grpc import translation
from netkiln.serve.http.compression import decompress
from netkiln.serve.http.errors import code_of
from netkiln.serve.http.reading import read_raw_request, read_request
from netkiln.serve.http.writing import write_response
from netkiln.serve.messages import Request, Response, ServeError, dtype_of
from netkiln.serve.signature import Port, Signature

SPARE_BYTES = 2**23
HTTP, COMPRESSED, DEFLATE_STREAM, GZIP_MEMBERS, RAW, GRPC, GRPC_AS_JSON = range(7)

_MAX_BODY = 2**16
_RAW_PORTS = [Port(dtypes.FLOAT32, (-1, 2)), Port(dtype_of("BYTES"), (1,)), Port(dtypes.BOOL, (-1, -1))]
_VALUES = {"BOOL": True, "UINT8": 255, "INT32": -7, "UINT64": 1, "FP16": 0.5, "BF16": 2.0, "FP32": 1e9, "BYTES": "é"}


def seeds() -> list[bytes]:
    def encode(**fields: object) -> bytes:
        return json.dumps(fields).encode()

    def tensor(name: str, datatype: str, **fields: object) -> dict[str, object]:
        return {"name": name, "datatype": datatype, "shape": [1, 2], **fields}

    plain = [encode(inputs=[tensor("x", datatype, data=[[each, each]])]) for datatype, each in _VALUES.items()]
    plain.append(encode(inputs=[tensor("x", "FP64", data=[float("nan"), 1])], parameters={"own": 1}))
    strings = struct.pack("<I2sI", 2, b"ab", 0)
    binary = encode(
        id="7",
        parameters={"sequence_id": 1, "sequence_start": True, "priority": 2, "timeout": 9, "binary_data_output": True},
        inputs=[
            tensor("x", "INT16", parameters={"binary_data_size": 4}),
            tensor("y", "BYTES", parameters={"binary_data_size": len(strings)}),
        ],
        outputs=[{"name": "x", "parameters": {"binary_data": False, "classification": 1}}],
    )
    typed = encode(
        parameters={"sequence_id": {"string_param": "a"}, "own": {"double_param": 1.5}},
        inputs=[
            tensor("x", "INT8", contents={"int_contents": [1, 2]}),
            tensor("y", "FP32", contents={"fp32_contents": [1, 2]}),
            tensor("z", "BYTES", contents={"bytes_contents": ["YQ==", ""]}),
        ],
        outputs=[{"name": "x", "parameters": {"classification": {"int64_param": 1}}}],
    )
    raw = encode(inputs=[tensor("x", "FP16")], raw_input_contents=["AAAAAA=="])
    return [
        *(join(HTTP, each) for each in plain),
        join(HTTP, binary, bytes(4) + strings),
        join(COMPRESSED, zlib.compress(plain[0])),
        join(COMPRESSED, _gzip(plain[0][:9]) + _gzip(plain[0][9:])),
        join(DEFLATE_STREAM, zlib.compress(plain[0], 0, -zlib.MAX_WBITS)),
        join(GZIP_MEMBERS, plain[0][:9], b"", plain[0][9:]),
        join(RAW, bytes(16), b""),
        join(RAW, b"text", b"a"),
        *(join(GRPC_AS_JSON, each) for each in (typed, raw)),
        *(join(GRPC, _protobuf(each)) for each in (typed, raw)),
    ]


def parse(data: bytes) -> None:
    mode = mode_of(data)
    try:
        if mode in (GRPC, GRPC_AS_JSON):
            message = translation.parse(ModelInferRequest, data[1:] if mode == GRPC else _protobuf(data[1:]))
            request, wishes = translation.read_request(message)
            translation.write_response(request, _echo(request), wishes, ModelInferResponse())
            return
        if mode == RAW:
            body, choice = split(data, 2)
            signature = Signature("model", len(choice) // 3 % 2, {"x": _RAW_PORTS[len(choice) % 3]}, {})
            request, wishes = read_raw_request("model", "", body, signature)
            signature.admit(request)
        elif mode in (COMPRESSED, DEFLATE_STREAM, GZIP_MEMBERS):
            body = _compressed(data)
            body = decompress(body, b"gzip" if body.startswith(b"\x1f") else b"deflate", _MAX_BODY)
            assert len(body) <= _MAX_BODY
            request, wishes = read_request("model", "", body)
        else:
            header, tail = split(data, 2)
            request, wishes = read_request("model", "", header + tail, len(header))
        write_response(request, _echo(request), wishes)
    except ServeError as error:
        assert 400 <= code_of(error) < 500, "the server takes the blame"
        raise


def _echo(request: Request) -> Response:
    return Response(request.inputs, parameters=request.parameters)


def _gzip(data: bytes) -> bytes:
    return zlib.compress(data, 1, 16 + zlib.MAX_WBITS)


def _compressed(data: bytes) -> bytes:
    if mode_of(data) == GZIP_MEMBERS:
        return b"".join(map(_gzip, split(data, 3)))
    if mode_of(data) == COMPRESSED:
        return data[1:]
    try:
        checksum = zlib.adler32(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data[1:], 2 * _MAX_BODY))
    except zlib.error:
        checksum = 0
    return b"\x78\x01" + data[1:] + struct.pack(">I", checksum)


def _protobuf(text: bytes) -> bytes:
    """A change to JSON spoils no lengths, as one to the wire format does."""
    try:
        return json_format.Parse(text, ModelInferRequest()).SerializeToString()
    except (json_format.ParseError, ValueError):
        raise InputError("the input describes no message") from None
