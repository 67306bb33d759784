"""Turns Python that checks and derives numbers into TorchScript, by running every branch on symbols."""

import math
from collections.abc import Callable
from typing import Any

from scriptoptim._optim.options import Unknown

# Marks the ends of a symbol's expression inside a message.
_MARK = "\0"


def literal(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.text
    return repr(float(value)) if math.isfinite(value) else f"float('{value}')"


class Path:
    """One run of the traced code. It takes the given answers, and then says yes to every new question."""

    def __init__(self, answers: dict[str, bool]) -> None:
        self.answers = answers.copy()

    def holds(self, condition: str) -> bool:
        return self.answers.setdefault(condition, True)


def _comparison(sign: str) -> Callable[["Symbol", Any], bool]:
    return lambda self, other: self.path.holds(f"{self.text} {sign} {literal(other)}")


def _arithmetic(sign: str) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: Symbol(self.path, f"({self.text} {sign} {literal(other)})")


class Symbol(Unknown):
    """A float that only the script will know. What it cannot record raises TypeError."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __add__, __sub__, __mul__, __truediv__, __floordiv__ = map(_arithmetic, ("+", "-", "*", "/", "//"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | float | Symbol) and _comparison("==")(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def is_integer(self) -> bool:
        return self.path.holds(f"{self.text} % 1.0 == 0.0")

    def __repr__(self) -> str:
        return f"{_MARK}{self.text}{_MARK}"


def _refusal(error: ValueError) -> str:
    pieces = enumerate(str(error).split(_MARK))
    return f"raise ValueError({' + '.join(f'shown({text})' if i % 2 else repr(text) for i, text in pieces)})"


def _refuses(statements: list[str]) -> bool:
    return len(statements) == 1 and statements[0].startswith("raise ")


def indented(statements: list[str]) -> str:
    return "".join(f"\n    {line}" for statement in statements for line in statement.split("\n"))


def _branch(condition: str, yes: list[str], no: list[str]) -> list[str]:
    """What both branches do follows the `if`, or the text would double with each question."""
    common = yes if _refuses(no) else no if _refuses(yes) else [each for each in yes if each in no]
    branches = {condition: yes, f"not ({condition})": no}
    own = {test: [each for each in body if each not in common] for test, body in branches.items()}
    return [f"if {test}:{indented(body)}" for test, body in own.items() if body] + common


def trace(run: Callable[[Path], dict[str, Any]], answers: dict[str, bool] | None = None) -> list[str]:
    """Statements that raise the ValueError that `run` would, or fill `options` with what it would return."""
    path = Path(answers or {})
    try:
        statements = [f"options[{name!r}] = {literal(value)}" for name, value in run(path).items()]
    except ValueError as error:
        statements = [_refusal(error)]
    taken = path.answers
    while len(taken) > len(answers or {}):
        condition, _ = taken.popitem()
        statements = _branch(condition, statements, trace(run, taken | {condition: False}))
    return statements
