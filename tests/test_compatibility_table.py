"""docs/compatibility.md may cite only tests that exist."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_every_cell_names_a_test_or_says_that_there_is_none():
    lines = (DOCS / "compatibility.md").read_text(encoding="utf-8").splitlines()
    rows = [line.split("|")[1:-1] for line in lines if line.startswith("|")][2:]
    cells = [cell.strip() for name, *rest in rows if "**" not in name for cell in rest]
    assert cells
    for cell in cells:
        if cell != "–" and not cell.startswith("untested"):
            path, test = re.fullmatch(r'\[[^\]]+\]\((\S+) "(\w+)"\)', cell).groups()
            assert f"def {test}(" in (DOCS / path).read_text(encoding="utf-8"), cell
