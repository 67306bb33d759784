"""Runs the Python blocks of the README and of every page in docs/. tools/frameworks runs the recipes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from reference import LONG

TORCHS_OWN_WARNING = "You are using a Backend"  # From init_rpc.
ROOT = Path(__file__).parents[2]
WITH_COMMANDS = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
BLOCK = re.compile(
    r"^(?P<skip> *<!-- (not run|recipe: \w+) -->\n)?(?P<indent> *)```python\n(?P<code>.*?)^ *```$",
    re.M | re.S,
)


def program(text):
    """The page's blocks as one program, in which each line has the number that it has in the page."""
    lines = []
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines))
            lines += [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
    return "\n".join(lines)


# It downloads a model, and so has a long test of its own.
FINE_TUNING = ROOT / "docs" / "fine-tuning.md"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if program(page.read_text()) and page != FINE_TUNING
]


def test_blocks_are_found_and_marked_ones_left_out():
    page = "# Title\n```python\na\n```\n<!-- not run -->\n```python\nb\n```\n"
    page += "```sh\nc\n```\n  ```python\n  d\n  ```\n"
    assert program(page).split("\n") == ["", "", "a", *[""] * 9, "d"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    # A real file, since TorchScript compiles from source text, and a process of its own, since a page may
    # start RPC or set variables.
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program(page.read_text()) + "\n")
    command = [sys.executable, "-W", "error", "-W", f"ignore:{TORCHS_OWN_WARNING}", script]
    with subprocess.Popen(command, cwd=tmp_path, env=WITH_COMMANDS, start_new_session=True) as child:
        try:
            assert child.wait(550) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # With any server that it has started.


@pytest.mark.skipif(not LONG, reason="it takes minutes")
@pytest.mark.timeout(1800)
def test_fine_tuning(tmp_path):
    """Writes each Python block to the file that its first line names, and runs the shell's blocks."""
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```$", FINE_TUNING.read_text(), re.M | re.S):
        if language == "python":
            (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
        else:
            subprocess.run(["bash", "-e", "-c", code], cwd=tmp_path, env=WITH_COMMANDS, check=True)
