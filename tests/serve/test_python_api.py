"""`triton_python_backend_utils` outside the server, as a model's own unit tests have it."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest

from netkiln.serve.python import API_NAME, api, install, wire


@pytest.fixture
def not_installed():
    sys.modules.pop(API_NAME, None)
    yield
    sys.modules.pop(API_NAME, None)


def test_install_provides_the_module(not_installed):
    assert install() is install() is __import__(API_NAME) is api


def test_install_does_not_shadow_another(not_installed, tmp_path, monkeypatch):
    (tmp_path / f"{API_NAME}.py").write_text("IS_OTHER = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert install().IS_OTHER


@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, np.int64, np.float16, np.float32, ml_dtypes.bfloat16])
def test_dlpack_keeps_the_type_and_shares_the_memory(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    tensor = api.Tensor("x", array)
    assert api.triton_to_numpy_type(tensor.triton_dtype()) is dtype
    for source in tensor, tensor.to_dlpack():
        result = api.Tensor.from_dlpack("y", source).as_numpy()
        np.testing.assert_array_equal(result, array, strict=True)
        assert np.shares_memory(result, array)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array(["é", b"\xff", 3], dtype=object), [b"\xc3\xa9", b"\xff", b"3"]),
        (np.array([["a", "bc"]]), [[b"a", b"bc"]]),
        (np.array(b"a"), b"a"),
        (np.array([1, 2], ">i4"), [1, 2]),
        (np.float32(1.5), 1.5),
    ],
)
def test_what_is_sent_for_an_array(array, expected):
    [received] = api.InferenceResponse.unpack(
        wire.Decoder().feed(wire.encode(api.InferenceResponse([api.Tensor("x", array)]).pack(0, True)))[0]
    ).output_tensors()
    assert received.as_numpy().tolist() == expected


@pytest.mark.parametrize("kind", [bytes, bytearray, np.bytes_])
def test_bytes_serve_wherever_text_does(kind, capsys):
    word = kind("é".encode())
    request = api.InferenceRequest(request_id=word, requested_output_names=[word])
    assert (request.request_id(), request.requested_output_names()) == ("é", {"é"})
    assert api.Tensor(word, np.ones(1)).name() == api.Tensor.from_dlpack(word, np.ones(1)).name() == "é"
    assert api.TritonError(word).message() == "é"
    family = api.MetricFamily(kind(b"n"), word, api.MetricFamily.GAUGE)
    assert (family.name, family.description) == ("n", "é")
    api.Logger.log_warn(word)
    assert capsys.readouterr().err == "warning: é\n"


def test_numbers_and_layouts_are_those_of_tritons_bindings():
    assert (int(api.TritonError.NOT_FOUND), int(api.Logger.VERBOSE)) == (2, 3)
    assert api.InferenceRequest(timeout=np.array([5]), flags=np.uint8(1)).timeout() == 5
    assert api.Tensor("x", np.ones((2, 3)).T).as_numpy().flags.c_contiguous


@pytest.mark.parametrize("buffer", [np.ones((2, 2))[:, 0], np.ones(2, object)])
def test_a_buffer_that_triton_copies_may_be_reused(buffer):
    tensor = api.Tensor("x", buffer)
    buffer[:] = 0
    assert tensor.as_numpy().tolist() == [1, 1]


def test_messages_survive_being_cut_anywhere():
    messages = [(), ("a", b"\0" * 9), (1,)]
    data = b"".join(map(wire.encode, messages))
    for cut in range(len(data)):
        decoder = wire.Decoder()
        assert decoder.feed(data[:cut]) + decoder.feed(data[cut:]) == messages


def test_bytes_are_serialised_with_their_lengths():
    data = api.serialize_byte_tensor(np.array([b"ab", ""], dtype=object))
    assert data == b"\2\0\0\0ab\0\0\0\0"
    assert api.deserialize_bytes_tensor(data).tolist() == [b"ab", b""]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: api.Tensor("x", [1]), "needs a NumPy array, not list"),
        (lambda: api.Tensor("x", np.ones(1, complex)), "no datatype"),
        (lambda: api.Tensor("x", np.array([b""])).to_dlpack(), "BYTES"),
        (lambda: api.Tensor.from_dlpack("x", 1), "cannot be taken from DLPack"),
        (lambda: api.InferenceResponse(parameters={"a": [1]}), "parameter 'a'"),
        (lambda: api.InferenceRequest().get_response_sender().send(), "needs an InferenceResponse"),
        (lambda: api.InferenceRequest(model_name="m").exec(), "needs the server"),
        (lambda: api.MetricFamily("n", "", api.MetricFamily.COUNTER).Metric().set(1), "a counter has no `set`"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(api.TritonModelException, match=words):
        mistake()


def test_completing_may_not_contradict_the_configuration():
    written = {"name": "x", "data_type": "TYPE_FP32", "dims": [2]}
    config = api.ModelConfig(json.dumps({"max_batch_size": 4, "input": [written], "sequence_batching": {}}))
    config.add_input(written)
    assert api.get_input_config_by_name(config.as_dict(), "x") == written
    for mistake, words in [
        (lambda: config.add_input({**written, "dims": [3]}), r"dims \[2\]"),
        (lambda: config.add_output({"name": "y", "dims": [1]}), "lacks 'data_type'"),
        (lambda: config.set_max_batch_size(2), "max_batch_size 4"),
        (config.set_dynamic_batching, "sequence_batching"),
    ]:
        with pytest.raises(ValueError, match=words):
            mistake()


def test_a_sender_keeps_what_it_was_given():
    request, response = api.InferenceRequest(), api.InferenceResponse()
    request.get_response_sender().send(response, api.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    assert request.get_response_sender().sent == [response]
    with pytest.raises(api.TritonModelException, match="already had its final response"):
        request.get_response_sender().send(response)
