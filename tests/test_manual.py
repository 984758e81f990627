"""The manual's Python examples run, its links lead somewhere, and it names the whole API."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest

import cia_jax as cia

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RECIPES = ROOT / "docs/recipes.md"


def examples(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def recipe(word):
    """Runs the one recipe that holds this word, and gives its variables."""
    (block,), namespace = [block for block in examples(RECIPES) if word in block], {}
    exec(compile(block, RECIPES.name, "exec"), namespace)
    return SimpleNamespace(**namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, tmp_path, monkeypatch):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    for block in [] if page == RECIPES else examples(page):
        exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")


def test_the_recipe_for_random_coefficients_recovers_their_distribution():
    summary = (fit := recipe("hermegauss").fit).summary()
    assert fit.converged and summary.names == ("log_sd", "mean")
    assert (abs(summary.estimate - [np.log(0.5), 1]) < 3 * summary.standard_error).all()
    assert (summary.standard_error < 0.1).all()


def test_the_recipe_for_transitions_gives_rusts_likelihood(data, dtype, monkeypatch):
    monkeypatch.chdir(data)
    fit = recipe("rust_bus.csv").fit
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-3304.155, abs=2e-3)
    np.testing.assert_allclose(fit.params["costs"], [10.0750, 2.2930], rtol=1e-3)
    np.testing.assert_allclose(fit.standard_errors("bhhh")["costs"], [1.582, 0.639], rtol=2e-3)


@pytest.mark.slow
def test_the_recipe_for_nuts_agrees_with_the_fit():
    found = recipe("NUTS")
    draws = found.chain.get_samples()["weights"]
    fit = cia.fit_reward(found.mdp, found.features, found.seen, horizon=20)
    assert (abs(draws.mean(0) - fit.params) < 0.3 * fit.standard_errors()).all()
    np.testing.assert_allclose(draws.std(0), fit.standard_errors(), rtol=0.2)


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
