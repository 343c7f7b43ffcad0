import onnx
import pytest

from tests.frontends.onnx_models import parse


@pytest.fixture
def add(tmp_path):
    def add_model(name, text=None, config=None, version=1):
        (tmp_path / name / str(version)).mkdir(parents=True, exist_ok=True)
        if text:
            onnx.save(parse(text), tmp_path / name / str(version) / "model.onnx")
        if config is not None:
            (tmp_path / name / "config.pbtxt").write_bytes(config if isinstance(config, bytes) else config.encode())

    return add_model
