"""`make check` holds the order of the folders. This holds it among the modules inside them."""

import graphlib

import grimp

TREE_NODES = "bulkheads.supervisor.tree."


def test_only_the_trees_own_node_types_import_each_other():
    graph = grimp.build_graph("bulkheads", cache_dir=None)
    imports = {
        module: [
            other
            for other in graph.find_modules_directly_imported_by(module)
            if not (module.startswith(TREE_NODES) and other.startswith(TREE_NODES))
        ]
        for module in graph.modules
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300
