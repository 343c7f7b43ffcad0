"""Answers this process's imports of other tools' packages."""

import importlib
import sys
from collections.abc import Mapping
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from netkiln.compat.missing import MissingAttribute, MissingModule, not_provided

# Where each package's `MODULES` table is: its modules' names, and what each holds. A table loads on first use.
_TABLES = {
    "tvm": "netkiln.compat.tvm.names",
    "nnvm": "netkiln.compat.tvm.names",
    "torch_npu": "netkiln.compat.npu.names",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def _table(module: str) -> Mapping[str, Mapping[str, object]]:
    table: Mapping[str, Mapping[str, object]] = importlib.import_module(_TABLES[module.partition(".")[0]]).MODULES
    return table


def _explain(module: str, name: str) -> str:
    children = [each.rpartition(".")[2] for each in _table(module) if each.rpartition(".")[0] == module]
    return not_provided(module, name, [*_table(module)[module], *children])


def _submodule(module: str, name: str) -> ModuleType:
    if f"{module}.{name}" not in _table(module):
        raise MissingAttribute(_explain(module, name))
    return importlib.import_module(f"{module}.{name}")


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _TABLES:
            return None
        if name not in _TABLES and name not in _table(name):  # asking whether a package is there loads nothing
            parent, _, last = name.rpartition(".")
            raise MissingModule(_explain(parent, last))
        # Only for a package does a failed `from module import name` come here, where it gets explained.
        return ModuleSpec(name, self, origin="netkiln compat", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(_table(name)[name], __getattr__=partial(_submodule, name))
        if on_import := vars(module).pop("__on_import__", None):
            on_import()
