"""hf:// addresses, with the real client and a mock of the Hub."""

import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from onnx import helper

import netkiln as nk
from netkiln.serve import main as server
from tests.cli.conftest import netkiln  # noqa: F401
from tests.frontends.onnx_models import floats, make_model

X = floats(2, 32)
ADDRESS = "hf://owner/repo/onnx/model.onnx"


class Hub(ThreadingHTTPServer):
    """Has one repository, owner/repo."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.branches, self.requests = {}, {}, []

    def push(self, branch, files):
        self.branches[branch] = commit = f"{len(self.commits):040x}"
        self.commits[commit] = files


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.removeprefix("/api/models") + "/revision/main/" * self.path.startswith("/api")
        owner, repo, _, revision, name = map(unquote, path[1:].split("/", 4))
        self.server.requests.append((revision, name))
        commit = self.server.branches.get(revision, revision)
        data = self.server.commits.get(commit, {}).get(name)
        if (owner, repo) != ("owner", "repo"):
            status, headers = 401, {"X-Error-Code": "GatedRepo" if repo == "gated" else "RepoNotFound"}
        elif commit not in self.server.commits:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif data is None:
            status, headers = (403, {}) if name == "forbidden.onnx" else (404, {"X-Error-Code": "EntryNotFound"})
        else:
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(data or b"")}.items():
            self.send_header(key, value)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


def files_of(weights, location="./data/weights.bin"):
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], {"w": weights})
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return {"onnx/model.onnx": model.SerializeToString(), "onnx/data/weights.bin": weights.tobytes()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.push("main", files_of(floats(32, 32)))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def assert_multiplies(model, weights):
    np.testing.assert_allclose(model.run({"x": X})["y"], X @ weights, atol=1e-4)


def test_external_data_comes_from_the_same_commit(hub):
    assert_multiplies(nk.compile(ADDRESS), floats(32, 32))
    assert set(hub.requests) == {("main", "onnx/model.onnx"), (hub.branches["main"], "onnx/data/weights.bin")}


def test_a_revision_is_a_branch_a_reference_or_a_commit(hub):
    first = hub.branches["main"]
    for branch in ("main", "refs/pr/3"):
        hub.push(branch, files_of(floats(32, 32, seed=1)))
        assert_multiplies(nk.compile(ADDRESS.replace("repo", f"repo@{branch}")), floats(32, 32, seed=1))
    assert_multiplies(nk.compile(Path(ADDRESS.replace("repo", f"repo@{first}"))), floats(32, 32))


def test_what_was_fetched_works_offline(hub, monkeypatch):
    nk.compile(ADDRESS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_multiplies(nk.compile(ADDRESS), floats(32, 32))
    with pytest.raises(nk.Error, match="not in the cache, and HF_HUB_OFFLINE is set"):
        nk.compile("hf://owner/repo/other.onnx")


def test_load_quantize_and_the_commands_take_an_address(hub, netkiln, monkeypatch):  # noqa: F811
    assert netkiln("compile", ADDRESS, "-o", "model.kiln").status == 0
    hub.push("built", {"model.kiln": Path("model.kiln").read_bytes()})
    assert_multiplies(nk.load("hf://owner/repo@built/model.kiln"), floats(32, 32))
    assert "MatMul" in netkiln("inspect", "hf://owner/repo@built/model.kiln").out
    assert "agrees" in netkiln("check", ADDRESS).out
    assert list(nk.quantize(ADDRESS, [{"x": X}]).calibration.layers) == ["y"]
    served = []
    monkeypatch.setattr(server, "run", lambda options, *settings: served.append(options.file))
    assert netkiln("serve", ADDRESS).status == 0
    assert_multiplies(nk.compile(*served), floats(32, 32))


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://", "hf://owner/repo/file.onnx"),
        ("hf://datasets/owner/repo", "names no file"),
        ("hf://owner/other", "no such repository"),
        ("hf://owner/gated", "is gated"),
        ("hf://owner/no good/model.onnx", "hf://owner/repo/file.onnx"),
        ("hf://owner/other/model.onnx", "no such repository"),
        ("hf://owner/gated/model.onnx", "is gated"),
        ("hf://owner/repo@v9/model.onnx", "no revision 'v9'"),
        ("hf://owner/repo/model.onnx", "no such file"),
        ("hf://owner/repo/forbidden.onnx", "403"),
        ("hf://owner/repo@lacking/onnx/model.onnx", "'onnx/absent.bin' from owner/repo .* no such file"),
        ("hf://owner/repo@outside/onnx/model.onnx", "outside the model's folder"),
    ],
)
def test_errors_name_the_cause(hub, address, words):
    hub.push("lacking", files_of(X.T, "absent.bin"))
    hub.push("outside", files_of(X.T, "../weights.bin"))
    with pytest.raises(nk.Error, match=words):
        nk.compile(address)


def test_native_code_does_not_pass_as_onnx(hub, netkiln):  # noqa: F811
    nk.compile(ADDRESS).save("model.kiln")
    hub.push("main", {"model.onnx": Path("model.kiln").read_bytes()})
    assert "holds native code" in netkiln("bench", "hf://owner/repo/model.onnx").status


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(nk.Error, match=r"install .*\[hub\]"):
        nk.compile(ADDRESS)
