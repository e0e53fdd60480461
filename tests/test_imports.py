import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """import-linter can say this of packages, but not of the modules inside them."""
    graph = grimp.build_graph("shardkv", "shardkv_supervisor", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300
