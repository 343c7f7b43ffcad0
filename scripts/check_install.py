"""Installs netkiln as a user would, each time into a new environment outside the checkout, with no compiler in reach.

    python scripts/check_install.py [CASE ...]

`wheel` and `git` install from there, run the demo, and see that each missing extra names a command.
A case that is named after an extra installs from one of those or from a clone, runs that command, and uses the extra.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from ray_cluster import local_cluster

ROOT = Path(__file__).resolve().parents[1]
ORIGINS = ["wheel", "git"]
# And from where.
EXTRAS = {"serve": "git", "cross": "clone", **dict.fromkeys(["torch", "ray", "hub", "text", "checkpoints"], "wheel")}
PROGRAMS = ["bash", "git", "sh"]  # all that is on the PATH; pip is not, since the environment is never activated
HUB_MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
CHAT_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"

# Each of these needs one extra.
NEEDS = {
    "serve": ["netkiln", "serve", "digits.onnx"],
    "cross": ["netkiln", "export", "digits.onnx", "-o", "deploy"],
    "torch": ["python", "-c", "import netkiln.torch; netkiln.torch.register()"],
    "ray": ["python", "-c", "from netkiln.serve.cluster import app; app({})"],
    "hub": ["netkiln", "inspect", HUB_MODEL],
    "text": ["netkiln", "chat", "digits.kiln"],
    "checkpoints": ["netkiln", "inspect", "checkpoint"],
}
COPY_DEMO = """
import os, shutil, numpy
from netkiln.demo import HELD_OUT_PATH, MODEL_PATH
shutil.copy(MODEL_PATH, "digits.onnx")
os.mkdir("checkpoint")
open("checkpoint/config.json", "w").write("{}")
with numpy.load(HELD_OUT_PATH) as held_out:
    numpy.save("images.npy", held_out["images"][:8])
    numpy.save("labels.npy", held_out["labels"][:8])
"""
CALL_SERVER = """
import http.client, json, sys, numpy
images = numpy.load("images.npy")
tensor = {"name": "images", "datatype": "FP32", "shape": images.shape, "data": images.tolist()}
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=120)
connection.request("POST", "/v2/models/digits/infer", json.dumps({"inputs": [tensor]}))
output = json.load(connection.getresponse())["outputs"][0]
numpy.save("probabilities.npy", numpy.reshape(output["data"], output["shape"]))
"""
CHECK_DIGITS = "from numpy import load; assert (load('probabilities.npy').argmax(1) == load('labels.npy')).all()"
USE_TORCH = """
import torch, netkiln as nk, netkiln.torch
module, x = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU()).requires_grad_(False), torch.randn(2, 8)
exported = nk.compile(torch.export.export(module, (x,))).run({"input": x.numpy()})["output"]
torch.testing.assert_close(torch.tensor(exported), module(x))
torch.testing.assert_close(torch.compile(module, backend="netkiln")(x), module(x))
netkiln.torch.register()
torch.testing.assert_close((x.to("kiln") * 2).cpu(), x * 2)
"""
DEPLOY = """
import sys
from ray import serve
from netkiln.serve.cluster import app
serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
serve.run(app({"model_repository": "models"}))
"""


class User:
    """A new virtual environment, and an empty folder to work in."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.bin, tools = folder / "work", folder / "env/bin", folder / "tools"
        self.folder.mkdir()
        tools.mkdir()
        for name in PROGRAMS:
            (tools / name).symlink_to(shutil.which(name))
        self.variables = {name: value for name, value in os.environ.items() if not re.match("PYTHON|VIRTUAL_ENV", name)}
        self.variables |= {"PATH": str(tools), "NETKILN_CACHE_DIR": str(folder / "cache"), "PIP_COMPILE": "0"}
        self.run(sys.executable, "-m", "venv", self.bin.parent)

    def run(self, program: str | Path, *arguments: str | Path, fails: bool = False, **variables: str) -> str:
        """Returns standard output, or standard error if the command is meant to fail."""
        command = [self.bin / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=self.variables | variables, capture_output=True, text=True
        )
        if bool(result.returncode) != fails:
            sys.exit(
                f"{shlex.join(map(str, command))} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
            )
        return result.stderr if fails else result.stdout

    def install(self, origin: str, scratch: Path) -> None:
        clone = clone_of_checkout(scratch)
        if origin == "wheel" and not list(scratch.glob("*.whl")):
            self.run("pip", "wheel", "--no-deps", "--wheel-dir", scratch, clone)
        sources = {"wheel": next(scratch.glob("*.whl"), ""), "git": f"git+{clone.as_uri()}", "clone": clone}
        self.run("pip", "install", sources[origin])
        self.run("python", "-c", COPY_DEMO)

    def advice_for(self, extra: str) -> str:
        error = self.run(*NEEDS[extra], fails=True)
        command = re.search(rf"Install it with: (.* 'netkiln\[{extra}\]')$", error)
        if not command or (NEEDS[extra][0] == "netkiln" and "Traceback" in error):
            sys.exit(f"without the extra '{extra}', the error is:\n{error}")
        return command[1]


@cache
def clone_of_checkout(scratch: Path) -> Path:
    """The files as they are now, committed or not."""
    git = ["git", "-c", "user.name=check", "-c", "user.email=check@localhost", "-c", "commit.gpgsign=false"]
    snapshot = [*git, f"--git-dir={scratch / 'netkiln.git'}", f"--work-tree={ROOT}"]
    for command in ["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message=Snapshot"]:
        subprocess.run([*snapshot, *command], cwd=ROOT, check=True)
    subprocess.run([*git, "clone", "--quiet", "netkiln.git"], cwd=scratch, check=True)
    return scratch / "netkiln"


def check_origin(user: User) -> None:
    report = json.loads(user.run("netkiln", "demo", "--json"))
    if report["accuracy"] < 0.95:
        sys.exit(f"the demo reports {report}")
    for extra in EXTRAS:
        user.advice_for(extra)


def check_extra(user: User, extra: str) -> None:
    if extra == "hub":  # as in an environment that uv made
        user.run("pip", "uninstall", "--yes", "pip")
    command = user.advice_for(extra)
    if extra in ("torch", "checkpoints"):
        user.run("pip", "install", "torch==2.13.0")  # the release that is tested, and a CPU build where pip has one
    user.run(shutil.which("sh"), "-c", command)
    uses = {"serve": use_serve, "cross": use_cross, "torch": use_torch, "ray": use_ray, "hub": use_hub}
    (uses | {"text": use_text, "checkpoints": use_checkpoints})[extra](user)


def use_serve(user: User) -> None:
    command = [user.bin / "netkiln", "serve", "digits.onnx", "--http-port=0", "--grpc-port=0", "--metrics-port=0"]
    with subprocess.Popen(command, cwd=user.folder, env=user.variables, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if port := re.search(r"listening for HTTP on 127\.0\.0\.1:(\d+)", line):
                    user.run("python", "-c", CALL_SERVER + CHECK_DIGITS, port[1])
                    return
                print(line, end="")
            sys.exit("the server did not start")
        finally:
            server.terminate()


def use_cross(user: User) -> None:
    user.run(*NEEDS["cross"])
    user.run(user.folder / "deploy/digits", "images.npy")
    user.run("python", "-c", CHECK_DIGITS)


def use_torch(user: User) -> None:
    user.run("python", "-c", USE_TORCH)


def use_ray(user: User) -> None:
    (user.folder / "models/digits/1").mkdir(parents=True)
    shutil.copy(user.folder / "digits.onnx", user.folder / "models/digits/1/model.onnx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with local_cluster(1, user.bin / "python", user.variables) as (_, variables):
        user.run("python", "-c", DEPLOY + CALL_SERVER + CHECK_DIGITS, port, **variables)


def use_hub(user: User) -> None:
    if "input_ids" not in user.run(*NEEDS["hub"]):
        sys.exit(f"netkiln inspect does not list the inputs of {HUB_MODEL}")


def use_text(user: User) -> None:
    """This environment compiles the checkpoint, and the user's runs it."""
    subprocess.run(
        [sys.executable, "-m", "netkiln", "compile", CHAT_MODEL, "-o", user.folder / "chat.kiln"], check=True
    )
    ask(user, "chat.kiln")


def use_checkpoints(user: User) -> None:
    ask(user, CHAT_MODEL)


def ask(user: User, model: str) -> None:
    reply = user.run("netkiln", "chat", model, "--prompt", "What is the capital of France?", "--max-tokens", "20")
    if "Paris" not in reply:
        sys.exit(f"{model} replies {reply!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join([*ORIGINS, *EXTRAS])}")
    cases = parser.parse_args().cases or [*ORIGINS, *EXTRAS]
    if unknown := set(cases) - {*ORIGINS, *EXTRAS}:
        parser.error(f"there is no case {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            start = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                user = User(Path(folder))
                user.install(EXTRAS.get(case, case), Path(scratch))
                if case in EXTRAS:
                    check_extra(user, case)
                else:
                    check_origin(user)
            print(f"{case}: passed in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
