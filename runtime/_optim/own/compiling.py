"""Compiles a user's rule, and says what to write instead of what TorchScript lacks."""

import functools
import inspect
import itertools
import re

from torch.jit.frontend import FrontendError

from scriptoptim._optim.own.as_in_python import pythons_meaning
from scriptoptim._optim.own.errors import Fault, refusing
from scriptoptim.scripted import jit

_serial = itertools.count()

_SIGNATURES = {
    "init": "init(self, param: torch.Tensor, options: dict[str, float]) -> dict[str, torch.Tensor]",
    "update": "update(self, batch: so.Batch, options: dict[str, float]) -> None",
}
_AS_OPTION = "make it an option of so.rule, or write the number itself"
# For what the compiler says, followed by the line that it points at. The first that matches is given.
_ADVICE = {
    r"no attribute or method '(bfloat16|bool)'": r"write `.to(torch.\1)` for `.\1()`",
    r"not valid.*aten::norm\.": "write `x.norm(2, dim=...)` or `torch.linalg.vector_norm(x, dim=...)`",
    r"python value of type '\w+' cannot be used as a value": f"it reads no module's constant: {_AS_OPTION}",
    r"scriptoptim\.own\w+\.[^']*' object has no attribute or method '(\w+)'": (
        rf"it reads no class attribute, such as `\1`: {_AS_OPTION}; for a static method, write a function"
    ),
    r"set an attribute: data": "write `p.copy_(x)` for `p.data = x`, and `p -= x` for `p.data -= x`",
    r"Unknown type name": "use built-in types and torch's, and no `from __future__ import annotations`",
    r"was not annotated|Inferred the value for argument": "annotate every function's arguments",
    r"get (the )?source": "it needs the source text: define the rule in a file or a notebook",
    r"Comprehension ifs|GeneratorExp": "write a `for` loop that appends to a list",
    r"Lambda|function definitions": "define the function with `def`, outside the method",
}


def is_users(rule: type) -> bool:
    """Whether `so.rule` has made it."""
    return hasattr(rule, "_defaults")


def _check_signatures(rule: type) -> None:
    for name, wanted in _SIGNATURES.items():
        _, *arguments = inspect.signature(getattr(rule, name)).parameters.values()
        hints = [argument.annotation for argument in arguments]
        if [argument.name for argument in arguments] != re.findall(r"(\w+): ", wanted) or (
            hints[-1] is inspect.Parameter.empty
        ):
            raise Fault(f"its {name} must be declared as `def {wanted}`")


def _explained(message: str) -> str:
    # Up to the marked line of the innermost function. The calls that led there follow it.
    culprit = re.split(r"\n\s*~+(?: <--- HERE)?\n", message)[0]
    for pattern, advice in _ADVICE.items():
        if found := re.search(pattern, culprit, re.DOTALL):
            return f"TorchScript cannot compile it; {found.expand(advice)}\n{message}"
    return f"TorchScript cannot compile it\n{message}"


@functools.cache
def compile_rule(rule: type) -> None:
    # torch finds a script class by name, and would go on using the first of two that share one.
    rule._jit_override_qualname = f"__torch__.scriptoptim.own{next(_serial)}.{rule.__name__}"  # type: ignore[attr-defined]
    with refusing(rule.__name__), pythons_meaning():
        _check_signatures(rule)
        try:
            jit.script(rule)
        except (RuntimeError, OSError, FrontendError) as error:
            raise Fault(_explained(str(error).strip("\n"))) from None
