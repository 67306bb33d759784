"""Runs the Python blocks of the README and of every page in docs/."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(
    r"^(?P<skip> *<!-- not run -->\n)?(?P<indent> *)```python\n(?P<code>.*?)^ *```$", re.M | re.S
)


def program(text):
    """The page's blocks as one program, in which each line has the number that it has in the page."""
    lines = []
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if program(page.read_text())]


def test_blocks_are_found_and_marked_ones_left_out():
    page = "# Title\n```python\na\n```\n<!-- not run -->\n```python\nb\n```\n"
    page += "```sh\nc\n```\n  ```python\n  d\n  ```\n"
    assert program(page).split("\n") == ["", "", "a", *[""] * 9, "d"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    # A real file, since TorchScript compiles from source text.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(page.read_text()) + "\n")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
