"""Runs the blocks of docs/frameworks.md."""

import re
from pathlib import Path
from typing import Any

import torch

import scriptoptim as so

_PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
RECIPES = dict(re.findall(r"<!-- recipe: (\w+) -->\n```python\n(.*?)```", _PAGE.read_text(), re.DOTALL))


def recipe(name: str, **given: Any) -> dict[str, Any]:
    """The names that it defines, from those that are given."""
    names = {"__name__": name, "torch": torch, "so": so, **given}
    exec(compile(RECIPES[name], f"{_PAGE.name}: {name}", "exec"), names)
    return names
