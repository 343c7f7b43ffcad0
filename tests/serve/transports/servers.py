"""A small repository, and `netkiln serve` as a process."""

import http.client
import json
import re
import ssl
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tritonclient.grpc import service_pb2

from netkiln.serve.messages import datatype_of
from netkiln.serve.protocol.tensors import to_bytes

INTEGERS = [f"{sign}INT{bits}" for sign in ("U", "") for bits in (8, 16, 32, 64)]
DATATYPES = ["BOOL", *INTEGERS, "FP16", "BF16", "FP32", "FP64", "BYTES"]
ANY_PORTS = ["--http-port=0", "--grpc-port", "0", "--metrics-port=0"]


def port(role, name, datatype, dims, more=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_{datatype.replace("BYTES", "STRING")} dims: {dims} {more} }}\n'


def x_to_y(datatype, dims, more=""):
    return port("input", "x", datatype, dims) + port("output", "y", datatype, dims, more)


COUNT_TO_FLOATS = port("input", "x", "INT64", [1]) + port("output", "y", "FP32", [-1])
# Each model's configuration, and what it does with a `request` whose first input is `x`.
MODELS = {
    "echo": (
        "".join(
            port("input", name, name, [-1, -1], "optional: true") + port("output", f"{name}_", name, [-1, -1])
            for name in DATATYPES
        ),
        "yield reply(**{each.name() + '_': each.as_numpy() for each in request.inputs()})",
    ),
    "scores": ("max_batch_size: 4 " + x_to_y("FP32", [3], 'label_filename: "labels.txt"'), "yield reply(y=x)"),
    "counting": (x_to_y("INT32", [-1]), "yield reply(y=np.arange(x.item(), dtype=np.int32))"),
    "seen": (x_to_y("BYTES", [1]), "yield reply(y=np.array([request.parameters()], object))"),
    "failing": (
        x_to_y("BYTES", [1]),
        "yield pb.InferenceResponse(error=pb.TritonError('é' * 9000, getattr(pb.TritonError, x[0].decode())))",
    ),
    "total": (
        "max_batch_size: 4 sequence_batching { max_sequence_idle_microseconds: 600000000 } " + x_to_y("INT32", [1]),
        "TOTALS[request.correlation_id()] += x.item(); yield reply(y=np.int32([[TOTALS[request.correlation_id()]]]))",
    ),
    "zeros": (
        "model_transaction_policy { decoupled: true } " + x_to_y("INT32", [-1]),
        "sender = request.get_response_sender()\n"
        "    for size in x: sender.send(reply(y=np.zeros(size, np.int32)))\n"
        "    yield sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)",
    ),
    # It makes PATH.reached, then waits for PATH.open.
    "gate": (
        "max_batch_size: 1 dynamic_batching { default_queue_policy { max_queue_size: 8 } } " + x_to_y("BYTES", [1]),
        "pathlib.Path(x.item().decode() + '.reached').touch()\n"
        "    while not os.path.exists(x.item() + b'.open'): time.sleep(0.005)\n"
        "    yield reply(y=x)",
    ),
}
MODELS["stuck"] = x_to_y("BYTES", [1]), MODELS["gate"][1]  # with a queue of the default size
# Only for those who name them.
RARE_MODELS = {
    "blank": (COUNT_TO_FLOATS, "yield reply(y=np.broadcast_to(np.float32(0), x))"),
    "relay": (
        COUNT_TO_FLOATS,
        "yield pb.InferenceRequest(model_name='fill', inputs=request.inputs(), requested_output_names=['y']).exec()",
    ),
}
SOURCE = """
import collections, os, pathlib, time
import numpy as np
import triton_python_backend_utils as pb

TOTALS = collections.Counter()

def reply(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])

def answer(request, x):
    {}

class TritonPythonModel:
    def execute(self, requests):
        responses = [next(answer(each, each.inputs()[0].as_numpy())) for each in requests]
        return responses if responses[0] else None
"""


def write_repository(folder, *names):
    for name in names or MODELS:
        config, code = (MODELS | RARE_MODELS)[name]
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(config)
        (folder / name / "labels.txt").write_text("ash\nbirch\ncedar\n")
        (folder / name / "1/model.py").write_text(SOURCE.format(code), "utf-8")
    return folder


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def json_request(data, datatype="FP32", shape=None, name="x", **members):
    tensor = {"name": name, "datatype": datatype, "shape": np.shape(data) if shape is None else shape, "data": data}
    return json.dumps({"inputs": [tensor], **members}).encode()


def message(model, x, id=""):
    request = service_pb2.ModelInferRequest(model_name=model, id=id, raw_input_contents=[to_bytes(x)])
    request.inputs.add(name="x", datatype=datatype_of(x.dtype), shape=x.shape)
    return request


def self_signed(folder, name):
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    making += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@dataclass
class Server:
    process: subprocess.Popen
    log: Path
    addresses: dict[str, str]  # of HTTP, gRPC and metrics
    trust: ssl.SSLContext | None = None
    headers: dict[str, str] | None = None  # for every call

    def connect(self, endpoint="HTTP"):
        if self.trust:
            return http.client.HTTPSConnection(self.addresses[endpoint], timeout=120, context=self.trust)
        return http.client.HTTPConnection(self.addresses[endpoint], timeout=120)

    def call(self, method, path, body=None, headers=(), endpoint="HTTP"):
        with closing(self.connect(endpoint)) as connection:
            connection.request(method, path, body, {**(self.headers or {}), **dict(headers)})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, model, more=""):
        _, text = self.call("GET", "/metrics", endpoint="metrics")
        return float(re.search(rf'^nv_inference_{name}{{model="{model}",{more}version="1"}} (.*)$', text, re.M)[1])


@contextmanager
def serving(log, *arguments, **options):
    command = [sys.executable, "-m", "netkiln", "serve", *ANY_PORTS, *map(str, arguments)]
    with log.open("w") as output, subprocess.Popen(command, stderr=output, **options) as process:
        try:
            wait_until(lambda: re.search("listening.*\n", log.read_text()) or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server(process, log, dict(re.findall(r"(\w+) on (127\.0\.0\.1:\d+)", log.read_text())))
            process.terminate()
            assert process.wait(120) == 0
            assert "Traceback" not in log.read_text(), log.read_text()
        finally:
            process.kill()
