"""Imports go one way, as docs/architecture.md draws them. Those inside functions count too."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ["infra", "pipeline", "trainer", "tune", "unireco"]
# In trainer/, each may import only those before it. The commands and __init__ come after all.
CORE = ["losses", "config", "model", "data", "encoding", "training", "runs", "evaluation"]
FOLDERS = [*CORE, "exports", "launch", "auto", "checking", "inference"]
TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): ast.parse(file.read_text("utf-8"))
    for package in PACKAGES
    for file in sorted((ROOT / package).rglob("*.py"))
}


def imports():
    """(importer, imported), both as lists of names."""
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{module} has a relative import"
                origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module.split("."), (origin + alias.name).split(".")) for alias in node.names)


def against(order, pairs):
    def place(name):
        return order.index(name) if name in order else len(order)

    return [f"{'.'.join(a)} imports {'.'.join(b)}" for a, b, depth in pairs if place(b[depth]) > place(a[depth])]


def test_between_packages():
    assert against(PACKAGES, [(a, b, 0) for a, b in imports() if b[0] in PACKAGES]) == []


def test_between_the_folders_of_trainer():
    assert {init.parent.name for init in ROOT.glob("trainer/*/__init__.py")} <= set(FOLDERS)
    assert against(FOLDERS, [(a, b, 1) for a, b in imports() if a[0] == b[0] == "trainer"]) == []


def test_no_modules_import_each_other_in_a_circle():
    modules = {name.removesuffix(".__init__") for name in TREES}
    graph = defaultdict(set)
    for importer, imported in imports():
        names = ".".join(imported), ".".join(imported[:-1])  # a module, or else a name in one
        if module := next((name for name in names if name in modules), None):
            graph[".".join(importer).removesuffix(".__init__")].add(module)
    assert "infra.storage" in graph["infra.stored_folder"]
    TopologicalSorter(graph).prepare()  # its CycleError names the modules


def test_the_core_names_neither_ray_nor_mlflow():
    assert [(a, b) for a, b in imports() if a[0] == "trainer" and a[1] in CORE and b[0] in ("ray", "mlflow")] == []


def test_a_class_name_has_one_meaning():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
