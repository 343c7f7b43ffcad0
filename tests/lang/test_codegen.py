"""A module compiles in parts, on several threads, and their objects are joined."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.base.dtypes import INT64
from netkiln.lang import Module, codegen
from netkiln.lang.targets import host
from netkiln.ops.reference import evaluate
from netkiln.runtime.loader import Library
from tests.support import assert_close, graph_of, random_inputs, weights


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(codegen, "_PART_LENGTH", 1)


def chain(target, length=30):
    """`sum()` adds a number from each of that many functions, which look it up in one table."""
    module = Module(target)

    def link(n):
        def write(k):
            own = k.global_pointer(module.table(np.arange(length + 1)), INT64)[n]
            k.leave(own + k.call(link(n - 1)) if n else own)

        return module.function("sum" if n == length else "link", [], write, returns=INT64, key=n, exported=n == length)

    link(length)
    return module


def test_functions_call_each_other_across_parts(small_parts):
    module = chain(host())
    assert len(module.parts(1)) == 31
    library = Library(codegen.object_code(module), "sum")
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("sum"))() == sum(range(31))


def test_only_exports_can_meet_the_names_of_another_object(small_parts):
    module = chain(host())
    name = re.search(r"@(link_\d+)", module.text())[1]
    with pytest.raises(nk.Error, match=name):
        Library(codegen.object_code(module), name)


def network():
    x = ops.placeholder("x", ["n", 40])
    return graph_of(ops.softmax(ops.sin(x @ weights([40, 50])) @ weights([50, 9])))


def test_a_board_links_a_model_in_parts(small_parts):
    graph = network()
    feed = random_inputs(graph, {"n": 7})
    with nk.connect("qemu://aarch64") as board:
        assert_close(board.load(nk.compile(graph, target="aarch64", cache=False)).run(feed), evaluate(graph, feed))


def test_threads_compile_at_once_and_get_the_same_code(small_parts):
    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(codegen.object_code, [chain(host())] * 24))) == 1


def test_a_thread_compiles_after_the_main_one_has_ended():
    script = """
import threading, netkiln as nk
from netkiln.demo import MODEL_PATH
def work():
    threading.main_thread().join()
    print(len(nk.compile(MODEL_PATH, cache=False).inputs))
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "1\n", done.stderr


def test_a_result_is_reused_only_where_it_is_sure_to_have_been_computed():
    def write(k, x):
        total = k.variable(x * 5)
        with k.when(x > 0):
            total.value += x * 3 + x * 5
        k.leave(total.value + x * 3)

    module = Module(host())
    module.function("f", [INT64], write, returns=INT64, exported=True)
    assert [module.text().count(f"mul i64 %a0, {factor}") for factor in (3, 5)] == [2, 1]
    library = Library(codegen.object_code(module), "f")
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("f"))
    assert [function(2), function(-2)] == [32, -16]
