"""The layout of the package: its names, and what imports what."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import cia_jax

PACKAGE = Path(cia_jax.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_files_share_a_name():
    assert repeated(path.stem for path in FILES) == ["__init__"]


def test_the_core_loads_no_file_reader_and_no_heavy_library():
    code = (
        "import sys, cia_jax\n"
        "cia_jax.solve, cia_jax.Grid, cia_jax.LabelledMDP, cia_jax.fit_reward\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert not {"cia_jax.io", "matplotlib", "pandas", "rich", "scipy"} & set(loaded.split())


def test_no_two_classes_share_a_name():
    nodes = (node for path in FILES for node in ast.parse(path.read_bytes()).body)
    assert repeated(node.name for node in nodes if isinstance(node, ast.ClassDef)) == []


def files_with(pattern):
    return {path.name for path in FILES if re.search(pattern, path.read_text("utf-8"))}


def test_one_file_holds_the_unstable_parts_of_jax():
    unstable = r"jax\.(_src|core|extend|experimental|interpreters|custom_batching|custom_deriv)"
    assert files_with(unstable) == {"unstable.py"}
    assert not files_with(r"\.jaxpr\b|[^_]primitive_batchers")


def test_only_the_storage_knows_of_pieces_and_index_tables():
    assert files_with(r"\.parts\b") <= {
        "pieces.py",
        "softmax.py",
        "storage.py",
        "dense.py",
        "sparse.py",
    }
    assert files_with(r"(mdp|storage)\.layout\b") <= {"schedule.py"}
