"""Puts the NumPy reference in place of generated code, so that a sweep of PyTorch's operators need not compile."""

import ctypes
import dataclasses
import math
from types import SimpleNamespace

import numpy as np

import netkiln as nk
from netkiln.frontends.aten import importer
from netkiln.ops.reference import evaluate
from netkiln.torch import launch, panels, random
from netkiln.torch.compile import programs
from netkiln.torch.device import kernels


def use_the_reference():
    """Kernels keep their graphs, and a launch evaluates them."""

    def run(self, addresses, generator, found=None):
        if self.kernel.code is None:
            return
        graph, unread, arrays = self.kernel.code, self.kernel.extra_sizes, {}
        for value, address in zip(graph.inputs, [0] * unread + addresses, strict=False):
            shape = self._evaluate(value.shape)
            if address:
                data = ctypes.string_at(address, math.prod(shape) * value.dtype.itemsize)
                arrays[value.name] = np.frombuffer(data, value.dtype).reshape(shape)
            else:
                arrays[value.name] = np.broadcast_to(np.zeros((), value.dtype), shape)
        results = evaluate(
            graph, arrays, seed=sum(random.STATE.draw(generator)) % 2**64 if self.kernel.is_random else 0
        ).values()
        for array, output, address in zip(results, self.outputs, addresses[len(arrays) - unread :], strict=True):
            if found is not None:
                order = output.result.order
                shape = tuple(array.shape[order.index(axis)] for axis in range(len(order)))
                tensor, address = self.blank_for(output.result, shape)()
                found.append(tensor)
            ctypes.memmove(address, array.tobytes(), array.nbytes)

    def prepare(self, kernel, *rest):
        without_code(self, dataclasses.replace(kernel, code=None), *rest)
        self.kernel = kernel

    def model(program):
        graph = importer.import_program(importer.functional(program), {}, None)
        return SimpleNamespace(inputs=graph.inputs, run=lambda arrays: evaluate(graph, arrays))

    kernels.disk = SimpleNamespace(capacity=int, fetch_or_build=lambda name, build, evicts: build())
    kernels._state = kernels.checks_data = lambda *arguments: ()
    kernels.Build = lambda graph, target: SimpleNamespace(artifact=lambda: graph)
    kernels.load = programs.load = programs.artifact_for = lambda graph: graph
    panels.load = panels.artifact_for = lambda graph: graph
    without_code = launch.Launch.__init__
    launch.Launch.__init__, launch.Launch.run, nk.compile = prepare, run, model
