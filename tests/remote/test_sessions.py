"""Sessions on boards and in the exported library give what they give here."""

import re
import subprocess
import sys

import numpy as np
import pytest

import netkiln as nk
from netkiln.lang import targets
from netkiln.remote import toolchain
from netkiln.remote.export.bundle import export
from tests import decoders
from tests.checkpoints import save_random
from tests.decoders import calls_of, logits_of
from tests.frontends.onnx_models import assert_same

LAUNCHERS = {"host": [], "powerpc": ["qemu-ppc"]}
# Reads commands, and prints the last logits of each session that steps.
CALLER = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
    model_error error;
    model_context *context = model_open("model.weights", 2, &error);
    model_session *sessions[2] = {model_session_open(&error), NULL};
    char command;
    size_t number;
    while (scanf(" %c %zu", &command, &number) == 2) {
        int64_t ids[200];
        model_inputs inputs = {.input_ids = ids};
        model_outputs outputs;
        size_t rows = command == 'b' ? 2 : 1, counts[] = {1, 1};
        bool succeeded = true, runs = command == 's' || command == 'f' || command == 'b';
        for (size_t each = 0; runs && each < number; each++)
            if (scanf("%lld", (long long *)&ids[each]) != 1) return 1;
        SET_SIZES;
        if (command == 's') succeeded = model_session_run(context, sessions[0], &inputs, &outputs, &error);
        if (command == 'f') succeeded = model_run(context, &inputs, &outputs, &error);
        if (command == 'b') succeeded = model_step(context, sessions, counts, 2, &inputs, &outputs, &error);
        if (command == 't') succeeded = model_session_truncate(sessions[0], number, &error);
        if (command == 'c') succeeded = (sessions[1] = model_session_copy(sessions[0], &error));
        if (command == 'r') model_session_reset(sessions[0]);
        if (!succeeded) fprintf(stderr, "%s (at %zu)\n", error.message, model_session_length(sessions[0]));
        for (size_t each = 0; runs && succeeded && each < outputs.logits.count; each++)
            printf("%.7g\n", outputs.logits.data[each]);
    }
    model_session_close(sessions[0]);
    model_session_close(sessions[1]);
    model_close(context);
    return 0;
}
"""


@pytest.fixture(scope="module")
def compile_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_random(folder, "llama", num_key_value_heads=2, num_hidden_layers=1, tie_word_embeddings=True)
    protos = {
        "grouped": decoders.grouped_decoder,
        "concatenating": decoders.concatenating_decoder,
        "recurrent": decoders.recurrent,
    }

    def compile_for(name, target):
        if name in protos:
            return nk.compile(protos[name](), state="auto", target=target)
        return nk.compile(folder, weights="int4", target=target)

    return compile_for


def assert_near(actual, expected, name):
    """Rounding the activations turns a last-place difference into a whole level."""
    assert_same(actual, expected, rtol=0, atol=0.05 if name == "int4" else 1e-3)


@pytest.mark.parametrize(("name", "target"), [("int4", "aarch64"), ("int4", "powerpc"), ("concatenating", "powerpc")])
def test_a_session_on_a_board(name, target, compile_for, qemu):
    def use(model):
        session, (prompt, dropped, step) = model.session(), calls_of(66, 3, 1)
        results = logits_of(session, [prompt, dropped])
        twin = session.copy()
        session.truncate(66)
        with pytest.raises(nk.Error, match="out of range"):
            session.run({"input_ids": [[1000]]})
        together = model.step([session, twin], [{"input_ids": step}] * 2)
        return [*results, *(each["logits"] for each in together), *logits_of(model, [step])]

    with nk.connect(f"qemu://{target}") as board:
        remote = board.load(compile_for(name, target), threads=2)
        assert_near(use(remote), use(compile_for(name, "host")), name)
        assert len(remote.time({"input_ids": [[1]]}, 0)) >= 3


def build_caller(model, target, folder):
    export(model.artifact, folder, "model")
    header = (folder / "model.h").read_text()
    sizes = {"batch": "rows", "tokens": "number / rows" if "size_t batch;" in header else "number"}
    setting = "; ".join(f"inputs.{name} = {value}" for name, value in sizes.items() if f"size_t {name};" in header)
    (folder / "caller.c").write_text(CALLER.replace("SET_SIZES", f"(void)rows; {setting}"))
    flags = [*toolchain.target_flags(targets.resolve(target)), *toolchain.LINK_FLAGS, "-Wall", "-Wextra", "-Werror"]
    subprocess.run(
        [sys.executable, "-m", "ziglang", "cc", *flags, "caller.c", "libmodel.a", "-o", "caller"],
        cwd=folder,
        check=True,
    )


@pytest.mark.parametrize(
    ("name", "target"), [("int4", "powerpc"), ("grouped", "host"), ("concatenating", "host"), ("recurrent", "powerpc")]
)
def test_a_session_in_c(name, target, compile_for, tmp_path):
    build_caller(compile_for(name, target), target, tmp_path)
    model, commands, expected = compile_for(name, "host"), [], []
    session = model.session()

    def step(command, runner, ids):
        commands.append(f"{command} {ids.size} {' '.join(map(str, ids.flat))}")
        expected.extend(logits_of(runner, [ids]))

    for ids in calls_of(*([1, 1, 1] if name == "recurrent" else [62, 1, 1, 1, 70, 1])):
        step("s", session, ids)
    step("f", model, ids)
    commands += ["s 1 1000", "c 0", "t 64"]
    errors = [rf"out of range.*\(at {session.length}\)"]
    twin = session.copy()
    if name == "recurrent":
        errors.append("cannot be cut back")
    else:
        session.truncate(64)
    step("s", session, ids)
    commands.append("b 2 7 9")
    if name in ("int4", "grouped"):
        expected += [each["logits"] for each in model.step([session, twin], [{"input_ids": [[n]]} for n in (7, 9)])]
    else:
        errors.append("one session at a time")
    commands.append("r 0")
    step("s", model, ids)

    run = {"cwd": tmp_path, "capture_output": True, "text": True, "check": True}
    result = subprocess.run([*LAUNCHERS[target], "./caller"], input="\n".join(commands), **run)
    assert all(re.search(*pair) for pair in zip(errors, result.stderr.splitlines(), strict=True)), result.stderr
    assert_near(
        [np.array(result.stdout.split(), np.float32)], [np.concatenate([each.ravel() for each in expected])], name
    )
    np.save(tmp_path / "ids.npy", ids)
    subprocess.run([*LAUNCHERS[target], "./model", "ids.npy", "--repeat", "2"], **run)
    assert_near([np.load(tmp_path / "logits.npy")], expected[-1:], name)
