import json

import numpy as np
import onnx

from tests.frontends.test_onnx_ml import classifier_of_colours


def test_the_commands_take_a_model_with_strings_and_dictionaries(netkiln):
    onnx.save(classifier_of_colours(), "model.onnx")
    np.save("colours.npy", [["red"], ["grün"]])
    for command in (["inspect"], ["check"], ["bench", "--profile", "--seconds=0.01"], ["compile", "-o", "model.kiln"]):
        assert netkiln(*command, "model.onnx").status == 0, command
    outputs = json.loads(netkiln("run", "model.kiln", "--input", "colours.npy", "--json").out)["outputs"]
    assert outputs["label"]["values"] == ["warm", "kühl"]
    assert json.loads(outputs["scores"]["values"][0]) == {"warm": 2, "kühl": 0.5}
    assert netkiln("run", "model.kiln", "--input", "colours.npy", "-o", "out.npz").status == 0
    assert np.load("out.npz")["label"].tolist() == ["warm", "kühl"]
