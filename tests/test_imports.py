"""Imports run one way."""

import ast
import graphlib
import importlib.util

from tests.support.builds import ROOT

# A part may import only those on later rows.
ORDER = [
    {"__main__"},
    {"cli"},
    {"bench", "training"},
    {"detection"},
    {"__init__"},
    {"import_hook"},
    {"frozen"},
    {"patching"},
    {"families"},
    {"capture"},
    {"cuda_graphs"},
    {"data"},
    {"ops"},
    {"plan"},
    {"conv"},
    {"runtime"},
    {"kernels"},
    {"reference"},
    {"models"},
    {"terminal"},
    {"files", "text"},
]
RANKS = {part: rank for rank, parts in enumerate(ORDER) for part in parts}


def imports():
    """The modules of ours that each module names, at its top or in a function."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in ROOT.glob("yolo_kernels/**/*.py")
    }
    found = {name: set() for name in files}
    for name, path in files.items():
        nodes = list(ast.walk(ast.parse(path.read_text())))
        branches = (
            node for node in nodes if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        )
        for_annotations = {node for branch in branches for node in branch.body}
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node not in for_annotations:
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), name.rpartition(".")[0]
                )
                for alias in node.names:
                    places = f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__"
                    found[name].update([place for place in places if place in files][:1])
    # `save` must know whether a live block runs known code. It imports that only when it is called.
    found["yolo_kernels.models.checkpoint.live"].remove("yolo_kernels.families.registry")
    return found


def test_a_part_imports_only_the_parts_below_it():
    pairs = [(name, other) for name, others in imports().items() for other in others]
    parts = {pair: [name.split(".")[1] for name in pair] for pair in pairs}
    assert len(pairs) > 200
    assert [pair for pair, (own, other) in parts.items() if own != other and RANKS[own] >= RANKS[other]] == []


def test_no_modules_import_each_other():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
