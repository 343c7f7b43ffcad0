"""The fuzzer's targets, without atheris: their seeds, seeded changes to those, and each kind of fault found so far."""

import hashlib
import importlib
import json
import tracemalloc
import zlib
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import netkiln as nk
from fuzz.judging import judge
from fuzz.mutation import mutate
from fuzz.targets import NAMES, as_file, board, calibration, join, kiln, requests
from netkiln.formats.arrays import read_arrays
from netkiln.remote.protocol import Kind, pack
from netkiln.serve.http.compression import decompress
from netkiln.serve.http.reading import read_json

TARGETS = {name: importlib.import_module(f"fuzz.targets.{name}") for name in NAMES}


def assert_refused(target, data, message):
    judge(target, data)
    with pytest.raises(nk.Error, match=message):
        target.parse(data)


@pytest.mark.parametrize("name", NAMES)
def test_seeds_are_accepted_and_changes_to_them_do_no_harm(name):
    target, random = TARGETS[name], Random(0)
    seeds = target.seeds()
    for seed in seeds:
        target.parse(seed)
    for _ in range(60):
        judge(target, mutate(random.choice(seeds), random))


@pytest.mark.parametrize(
    ("parse", "fault"),
    [(int, ValueError), (lambda data: bytearray(2**22), AssertionError), (lambda data: np.log(0), RuntimeWarning)],
)
def test_the_judge_sees_faults(parse, fault):
    with pytest.raises(fault):
        judge(SimpleNamespace(parse=parse, SPARE_BYTES=2**20), b"x")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"x86_64-unknown-linux-gnu"', "7", "'triple' is missing or is not of type str"),
        ('"sse3"', "[]", "'features' cannot hold"),
        ('"optional":true', '"optional":"yes"', "'optional'"),
        ('"name":"x"', '"name":{}', "'name'"),
        ('"name":"x"', '"name":"rows"', "two tensors have one name"),
        ('"float32"', "null", "'dtype'"),
        ('"float32"', '"i4,("', "unknown type"),
        ("[2]", "[-2]", "shape of 'rows' is impossible"),
        ("[2]", str([1] * 17), "shape of 'rows' is impossible"),
        ("[2]", "[2.5]", "'shape' cannot hold 2.5"),
        ('"buffers":6', '"buffers":Infinity', "'buffers'"),
        ('"buffers":6', '"buffers":3', "number of buffers"),
        ('"buffers":6', '"buffers":4294967296', "number of buffers"),
        ('"index {0} is out of range for {1}"', "0", "'checks' cannot hold"),
        ('["index"]', '["index","other"]', "differ in number"),
        ('["index"]', '["stack"]', "'stack' is not a valid"),
        ('"dense"', "null", "'nodes' cannot hold"),
        ('"arena_bytes":null', f'"arena_bytes":{10**400}', "arena's size"),
    ],
    ids=lambda each: each[:24],
)
def test_a_manifest_is_checked_even_if_its_checksum_matches(old, new, message):
    assert_refused(kiln, kiln.seeds()[-1].replace(old.encode(), new.encode()), message)


def test_a_feature_with_no_name_is_only_lacking():
    kiln.parse(kiln.seeds()[-1].replace(b'"sse3"', b'""'))


@pytest.mark.parametrize(
    ("layer", "changes", "message"),
    [
        ("conv", {"scale": 1e-30, "channel_scales": [1e-30, 1]}, "overflow float32"),
        ("matmul", {"channel_scales": [3e38, 3e38], "scale": 3e38}, "overflow float32"),
        ("gather", {}, "does not suit that layer"),
    ],
)
def test_a_calibration_that_would_ruin_the_model_is_refused(layer, changes, message):
    document = json.loads(calibration.seeds()[0])
    document["layers"][layer]["activation"] = document["layers"]["conv"]["activation"] | changes
    assert_refused(calibration, json.dumps(document).encode(), message)


LOADED = [(Kind.DONE, pack(1, 64)), (Kind.DONE, b"")]


@pytest.mark.parametrize(
    "data",
    [
        board.script(board.AGENT, (Kind.PROGRAM, pack(2**28) + hashlib.sha256().digest())),
        board.script(board.RUNNER, *LOADED, (Kind.TENSOR, pack(2, 1, 2**24, 4))),
    ],
    ids=["program", "output"],
)
def test_announced_data_takes_no_memory_until_it_comes(data):
    assert_refused(board, data, "the script has ended")


@pytest.mark.parametrize("change", [{"target": "\x1b[2J"}, {"target": []}, {"lacks": [[]]}])
def test_a_board_describes_itself_in_plain_text(change):
    description = json.dumps({"architecture": "arm", "target": "armv7", "lacks": []} | change).encode()
    assert_refused(board, board.script(board.DESCRIPTION, (Kind.DONE, description)), "description of the CPU")


@pytest.mark.parametrize("empty_entry", [b"\x2a\0", b"\x32\0", b"\x3a\0"], ids=["inputs", "outputs", "raw"])
def test_a_grpc_request_cannot_list_millions_of_tensors(empty_entry):
    assert_refused(requests, join(requests.GRPC, empty_entry * (2**16 + 1)), "at most 65536")


@pytest.mark.parametrize("number", [2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**40])
def test_both_json_parsers_read_a_large_integer_alike(number):
    strict, loose = (json.dumps({"inputs": [], "parameters": {"a": number, "b": b}}).encode() for b in (0, np.nan))
    assert repr(read_json(loose)["parameters"]["a"]) == repr(read_json(strict)["parameters"]["a"])
    requests.parse(join(requests.HTTP, loose))


def test_a_gzip_member_does_not_copy_the_rest_of_the_body():
    body = zlib.compress(b"", wbits=31) * 1024 + bytes(2**22)
    tracemalloc.start()
    try:
        with pytest.raises(nk.Error, match="more data follows"):
            decompress(body, b"gzip", 2**23)
        assert tracemalloc.get_traced_memory()[1] < len(body) // 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [0, 2**16 - 23, 2**16, 200_000])
def test_gzip_members_may_end_anywhere_in_a_piece(size):
    parts = [Random(size).randbytes(size), bytes(300_000), b"end"]
    body = b"".join(zlib.compress(part, level, 31) for level, part in enumerate(parts))
    assert decompress(body, b"gzip", size + 300_003) == b"".join(parts)
    with pytest.raises(nk.Error, match="over the limit"):
        decompress(body, b"gzip", size + 300_002)


@pytest.mark.parametrize(("descr", "shape"), [("<f4", (2**70,)), ((), (1,)), ("<f4", (True,))])
def test_a_damaged_npy_header_is_refused(descr, shape):
    header = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    with pytest.raises(nk.Error, match="cannot be read as arrays"):
        read_arrays(as_file(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(4)))


def test_a_garbled_name_of_a_type_is_refused():
    with pytest.raises(nk.Error, match="not supported"):
        nk.ops.placeholder("x", [1], "i4,(")
