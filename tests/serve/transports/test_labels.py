"""A model with string categories, string labels and dictionaries, through Triton's client."""

import json

import numpy as np
import onnx
import tritonclient.http as http

from tests.frontends.onnx_models import run_onnxruntime
from tests.frontends.test_onnx_ml import classifier_of_colours
from tests.serve.transports.servers import serving


def test_strings_and_dictionaries_go_as_bytes(tmp_path):
    model, colours = classifier_of_colours(), np.array([["red"], ["grün"], ["new"]], object)
    (tmp_path / "models" / "colours" / "1").mkdir(parents=True)
    onnx.save(model, tmp_path / "models" / "colours" / "1" / "model.onnx")
    labels, scores = run_onnxruntime(model, {"colour": colours})
    with serving(tmp_path / "log", "--model-store", tmp_path / "models") as server:
        given = http.InferInput("colour", [3, 1], "BYTES").set_data_from_numpy(colours)
        reply = http.InferenceServerClient(server.addresses["HTTP"]).infer("colours", [given])
    assert [each.decode() for each in reply.as_numpy("label").ravel()] == labels.tolist()
    assert [json.loads(each) for each in reply.as_numpy("scores").ravel()] == scores
