"""The name by which the package's entry point offers `torch.compile` its back end."""

from netkiln.torch.compile.backend import compile_graph as compile_graph
