"""import-linter is told to pass over the imports that are only for annotations, so this is a test."""

import graphlib

import grimp


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("netkiln", exclude_type_checking_imports=False, cache_dir=None)
    modules = {"netkiln.serve", *graph.find_descendants("netkiln.serve")}
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # its CycleError names the modules
    assert order.index("netkiln.serve.compiled") < order.index("netkiln.serve.core")  # by an import in a function
