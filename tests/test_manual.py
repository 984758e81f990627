"""The manual's Python examples run, its links lead somewhere, and it names the whole API."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import cia_jax as cia

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")


def test_the_api_page_is_complete():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in cia.__all__ if not re.search(rf"\b{name}\b", text)] == []


def test_the_core_loads_no_other_library_and_sets_no_option():
    program = """
import sys, jax
before = dict(jax.config.values)
import cia_jax as cia
cia.solve, cia.sweep, cia.fit_model
assert not {"pandas", "matplotlib", "scipy", "optax", "gymnasium", "typer"} & set(sys.modules)
assert before.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
