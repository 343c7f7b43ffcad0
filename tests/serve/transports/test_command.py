"""`netkiln serve`: its flags, TLS and the token, and how it stops."""

import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from netkiln.cli import main
from netkiln.cli import serving as command
from tests.frontends.onnx_models import parse
from tests.serve.transports.servers import ANY_PORTS, json_request, self_signed, serving, wait_until, write_repository


def refusal(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["netkiln", "serve", *arguments])
    with pytest.raises(SystemExit) as exit:
        main()
    return exit.value.code


def failure(*arguments):
    words = [sys.executable, "-m", "netkiln", "serve", *ANY_PORTS, *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either --model-repository DIR or one model file"),
        (["a.onnx", "--model-store=b"], "either"),
        (["a.onnx", "--htp-port=1"], "no option --htp-port"),
        (["a.onnx", "--http-=1"], "--http- may mean --http-address or"),
        (["--model-rep=s3://bucket/models"], "aws s3 sync s3://bucket/models"),
        (["gs://bucket/a.onnx"], "in cloud storage"),
        (["a.onnx", "--http-header-forward-pattern=("], "not a regular expression"),
        (["a.onnx", "--cache-config=local,size=big"], "local,size=BYTES"),
        (["a.onnx", "--allow-http=maybe"], "true or false"),
        (["a.onnx", "--allow-http=0", "--allow-grpc", "False"], "both false"),
        (["a.onnx", "--load-model=a"], "needs --model-control-mode=explicit"),
        (["a.onnx", "--http-restricted-api=health:a=b"], "--token-file"),
        (["a.onnx", "--tls-cert=a.pem"], "both --tls-cert and --tls-key"),
        (["a.onnx", "--token-file=/dev/null"], "must hold a token"),
    ],
)
def test_a_bad_flag_is_named(monkeypatch, arguments, cause):
    assert cause in refusal(monkeypatch, *arguments)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert "pip install 'netkiln[serve]'" in refusal(monkeypatch, "a.onnx")


def test_a_busy_port_is_one_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        [message] = failure(tmp_path, "--grpc-port", busy.getsockname()[1]).splitlines()
    assert "in use" in message and "--grpc-port" in message


def test_exit_on_error(tmp_path):
    (tmp_path / "broken/1").mkdir(parents=True)
    (tmp_path / "broken/config.pbtxt").write_text("inputs {")
    assert "did not load: broken" in failure("--model-repository", tmp_path, "--exit-on-error=true")


def test_mutual_tls_admits_only_the_authoritys_clients(tmp_path):
    ours, known, stranger = (self_signed(tmp_path, name) for name in ("server", "known", "stranger"))
    flags = ["--tls-cert", ours[0], "--tls-key", ours[1], "--tls-client-ca", known[0]]
    with serving(tmp_path / "log", write_repository(tmp_path / "models", "scores"), *flags) as server:

        def over_https(identity, endpoint, *call):
            trust = ssl.create_default_context(cafile=ours[0])
            if identity:
                trust.load_cert_chain(*identity)
            server.connect = lambda name: http.client.HTTPSConnection(server.addresses[name], context=trust)
            return server.call(*call, endpoint=endpoint)[0] == 200

        def over_grpc(identity):
            files = dict(zip(("certificate_chain", "private_key"), identity, strict=False), root_certificates=ours[0])
            with triton.InferenceServerClient(server.addresses["gRPC"], ssl=True, **files) as client:
                return client.is_model_ready("scores")

        for call in (
            lambda identity: over_https(identity, "HTTP", "POST", "/v2/models/scores/infer", json_request([[1, 2, 3]])),
            lambda identity: over_https(identity, "metrics", "GET", "/metrics"),
            over_grpc,
        ):
            assert call(known)
            for identity in ((), stranger):
                with pytest.raises((OSError, InferenceServerException)):
                    call(identity)


def test_a_checkpoint_with_quantized_weights(tmp_path):
    from tests.checkpoints import logits_of, save_random

    expected = logits_of(save_random(tmp_path / "tiny-1.5", "gpt2", num_hidden_layers=1), [5, 6])[-1]
    request = json.dumps({"inputs": [{"name": "input_ids", "datatype": "INT64", "shape": [1, 2], "data": [5, 6]}]})
    with serving(tmp_path / "log", tmp_path / "tiny-1.5", "--weights", "int8") as server:
        for _ in range(2):  # each request starts afresh
            (logits,) = json.loads(server.call("POST", "/v2/models/tiny-1.5/infer", request)[1])["outputs"]
            assert 1e-4 < abs(logits["data"] - expected).max() < 0.05 * abs(expected).max()


def test_one_file_with_tls_a_token_and_tritons_flags(tmp_path):
    certificate, key = self_signed(tmp_path, "server")
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "negate.onnx")
    flags = ["--tls-cert", certificate, "--tls-key", key, "--token-file", tmp_path / "token", "--log-verbose=1"]
    ignored = ["--cuda-memory-pool-byte-size", "0:1", "--disable-auto-complete-config", "--allow-gpu-metrics=false"]
    with serving(tmp_path / "log", *ignored, tmp_path / "negate.onnx", *flags) as server:
        [warning] = [line for line in server.log.read_text().splitlines() if "WARNING" in line]
        assert "--cuda-memory-pool-byte-size" in warning and "--allow-gpu-metrics" in warning
        with pytest.raises(OSError):
            server.call("GET", "/v2/health/live")

        trust = ssl.create_default_context(cafile=certificate)
        server.connect = lambda endpoint: http.client.HTTPSConnection(server.addresses[endpoint], context=trust)
        infer = "POST", "/v2/models/negate/infer", json_request([1, 2])
        assert server.call("GET", "/v2/health/ready")[0] == 200
        assert server.call(*infer)[0] == server.call(*infer, {"Authorization": "Bearer secre"})[0] == 401
        assert server.call("GET", "/metrics", endpoint="metrics")[0] == 401
        right = {"authorization": "Bearer secret"}
        assert "[-1.0,-2.0]" in server.call(*infer, right)[1]
        assert "explicit" in server.call("POST", "/v2/repository/models/negate/unload", None, right)[1]

        with triton.InferenceServerClient(server.addresses["gRPC"], ssl=True, root_certificates=certificate) as client:
            inputs = [triton.InferInput("x", [2], "FP32").set_data_from_numpy(np.float32([1, 2]))]
            assert client.is_server_live()
            assert client.infer("negate", inputs, headers=right).as_numpy("y").tolist() == [-1, -2]
            for call in (lambda: client.infer("negate", inputs), client.get_model_repository_index):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    call()
            errors = []
            client.start_stream(lambda result, error: errors.append(error))
            assert "UNAUTHENTICATED" in str(wait_until(lambda: errors)[0])


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_answers_every_accepted_request(tmp_path, gate, ending):
    body, results = json_request([[str(gate)]], "BYTES"), []
    inputs = [triton.InferInput("x", [1, 1], "BYTES").set_data_from_numpy(np.array([[bytes(gate)]], object))]
    with (
        serving(tmp_path / "log", write_repository(tmp_path / "models", "gate"), "--exit-timeout-secs=600") as server,
        closing(server.connect()) as waiting,
        triton.InferenceServerClient(server.addresses["gRPC"]) as client,
    ):
        waiting.request("POST", "/v2/models/gate/infer", body)
        client.async_infer("gate", inputs, lambda result, error: results.append(result or error))
        client.start_stream(lambda result, error: results.append(result or error))
        client.async_stream_infer("gate", inputs)
        wait_until(lambda: server.metric("pending_request_count", "gate") == 2)
        server.process.send_signal(ending)
        wait_until(lambda: server.call("GET", "/v2/health/ready")[0] == 400)
        assert server.call("POST", "/v2/models/gate/infer", body)[0] == 503
        gate.with_suffix(".open").touch()
        assert waiting.getresponse().status == 200
        assert server.process.wait(120) == 0  # though a connection and a stream are still open
        wait_until(lambda: len(results) == 3)
    [ended] = [each for each in results if not isinstance(each, triton.InferResult)]
    assert ended.status() == str(grpc.StatusCode.UNAVAILABLE)
