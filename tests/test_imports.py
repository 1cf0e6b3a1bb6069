"""Imports are layered and acyclic, `__init__.py` files only export, and importing is fast."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import fastgd as fg

ROOT = Path(fg.__file__).parent
# Each top-level module or subpackage may import from its layer and from lower layers.
LAYERS = [
    ["derivative_check", "errors", "runtime"],
    ["device"],
    ["jit"],
    ["losses", "penalties", "optimizer_base", "optimizers", "schedules", "stopping"],
    ["formulas", "kernels"],
    ["data"],
    ["types", "settings", "archive"],
    ["linalg", "objective"],
    ["inference"],
    ["result"],
    ["solvers", "autodiff"],
    ["api", "reference"],
    ["estimators", "plot"],
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
MODULE_PATHS = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
    if file != ROOT / "__init__.py"
}


def iter_imports(module):
    """Yield the fastgd modules that `module` imports, including imports inside functions."""
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fastgd"):
            for alias in node.names:
                child = f"{node.module}.{alias.name}"
                yield child if child in MODULE_PATHS else node.module


def test_no_module_imports_from_higher_layer():
    def get_layer_index(module):
        return LAYER_INDICES[module.split(".")[1]]

    assert not [
        (module, dependency)
        for module in MODULE_PATHS
        for dependency in iter_imports(module)
        if get_layer_index(module) < get_layer_index(dependency)
    ]


def test_import_graph_is_acyclic():
    sorter = graphlib.TopologicalSorter(
        {module: list(iter_imports(module)) for module in MODULE_PATHS}
    )
    assert set(sorter.static_order()) == set(MODULE_PATHS)


def is_import_or_export(statement):
    """Return whether `statement` is an import, or a literal `__all__` or `__version__`."""
    match statement:
        case ast.Import() | ast.ImportFrom():
            return True
        case ast.Expr(ast.Call(ast.Name("import_extra"))):  # Imports an optional dependency.
            return True
        case ast.Assign([ast.Name("__all__")], ast.List(elements)):
            return all(isinstance(element, ast.Constant) for element in elements)
        case ast.Assign([ast.Name("__version__")], ast.Constant()):
            return True
    return False


@pytest.mark.parametrize(
    "path", sorted(ROOT.rglob("__init__.py")), ids=lambda path: str(path.relative_to(ROOT))
)
def test_init_file_only_imports_and_exports(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
    assert [ast.unparse(node) for node in statements if not is_import_or_export(node)] == []


def test_import_loads_no_slow_or_optional_dependency():
    script = "import sys, fastgd; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    optional_packages = {
        "sklearn",
        "pandas",
        "polars",
        "pyarrow",
        "dask",
        "matplotlib",
        "tqdm",
        "narwhals",
        "array_api_compat",
        "torch",
    }
    assert not set(loaded_modules) & (optional_packages | {"scipy.sparse", "scipy.linalg"})
