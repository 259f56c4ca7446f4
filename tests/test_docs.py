"""The manual: its Python runs, its links lead somewhere, and it names what is public."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest

from fp8train.recipes.names import RECIPES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```")


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(text(page))], ids=lambda page: page.name
)
def test_the_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for match in BLOCK.finditer(text(page)):
        padding = "\n" * text(page).count("\n", 0, match.start(2))
        code = compile(padding + match[2], str(page), "exec")
        if not match[1]:
            exec(code, namespace)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)# ]*)#?([^) ]*)[) ]", BLOCK.sub("", text(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in text(PAGES[0]) for page in PAGES[1:])


@pytest.mark.parametrize(
    "package", ["", ".recipes", ".kernels", ".formats", ".checkpoint", ".health", ".optim"]
)
def test_the_api_page_names_everything_public(package):
    module, page = importlib.import_module(f"fp8train{package}"), text(ROOT / "docs" / "api.md")
    for name in module.__all__:
        assert getattr(module, name) is not None and re.search(rf"\b{name}\b", page), name


def test_the_recipes_page_gives_each_field_its_recipes():
    rows = dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", text(ROOT / "docs" / "recipes.md"), re.M))
    for name, recipe in RECIPES.items():
        documented = {field for field, owners in rows.items() if owners == "all" or name in owners}
        assert documented == {field.name for field in dataclasses.fields(recipe)}
