"""A trainer's calls to the owners of its parameters, and what it says when they fail."""

import dataclasses
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import rpc

from scriptoptim._errors import plain
from scriptoptim._optim.settings import Settings
from scriptoptim._optim.values import Group
from scriptoptim.distributed._rpc.edits import Options
from scriptoptim.distributed._rpc.fallback import PythonOwner
from scriptoptim.distributed._rpc.owner import ScriptedOwner, script_calls

# An owner's first optimizer may compile a kernel, which a time-out meant for steps does not allow for.
_BUILD_SECONDS = 600.0
_OWN_TIMEOUT = -1.0  # Stands for the one that RPC was started with.
_NUMBERED = re.compile(r"\b(gradient|parameter) (\d+)")


class Plan(NamedTuple):
    """How each owner builds its optimizer. `settings` is None for a scripted one, which has its own."""

    optimizer_class: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    serialized: bool
    settings: Settings | None


class Failure(NamedTuple):
    """In place of a result. Raised on the owner, it would be logged there and come back wrapped in text."""

    kind: type[Exception]
    message: str
    details: str
    answered: bool = True


@dataclasses.dataclass
class Link:
    """One owner. `indices` are the optimizer's numbers for the parameters that it has."""

    worker: str
    indices: list[int]
    owner: Any = None
    endpoint: Any = None
    kernel: str = ""


def _guarded(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        kinds = (kind for kind in (ValueError, TypeError, KeyError) if isinstance(error, kind))
        return Failure(next(kinds, RuntimeError), str(error) or repr(error), traceback.format_exc())


def _build(plan: Plan, groups: list[Group]) -> tuple[Any, ...]:
    def make(groups: list[Group]) -> Any:
        return plan.optimizer_class(groups, *plan.args, **plan.kwargs)

    if plan.settings is None:
        owner: Any = ScriptedOwner(make, groups, plan.serialized)
    else:
        owner = PythonOwner(make, groups, plan.settings)
    endpoint = owner.endpoint() if plan.settings is None else None
    return rpc.RRef(owner), endpoint, owner.kernel, dict(owner.optimizer.defaults), owner.options()


def _serve(rref: Any, method: str, edits: Options | None, *args: Any) -> tuple[Any, Options]:
    owner = rref.local_value()
    with owner.held():
        owner.edit(edits)
        return getattr(owner, method)(*args), owner.options()


def _failure(error: Exception) -> Failure:
    if "TorchScript" not in str(error):
        return Failure(RuntimeError, str(error).strip(), "", answered=False)
    raised = plain(error)
    return Failure(type(raised), str(raised), str(error))


def _send_python(worker: str, args: tuple[Any, ...], timeout: float = _OWN_TIMEOUT) -> Any:
    return rpc.rpc_async(worker, _guarded, args, timeout=timeout)


def _send_script(worker: str, args: tuple[Any, ...], name: str) -> Any:
    function = script_calls()[name]
    if torch.autograd._profiler_enabled():
        return rpc.rpc_async(worker, function, args)
    # What rpc_async comes to, after Python that takes as long as a small model's update.
    return rpc.api._invoke_rpc_torchscript(worker, function.qualified_name, args, {}, _OWN_TIMEOUT, False)


def _call_all(links: Sequence[Link], send: Callable[..., Any], args: Sequence[Any], *how: Any) -> list[Any]:
    """Calls all at once, and waits for all even after one has failed."""
    results: list[Any] = []
    for link, own in zip(links, args, strict=True):
        try:
            results.append(send(link.worker, own, *how))
        except RuntimeError as error:
            results.append(_failure(error))
    for index, future in enumerate(results):
        if not isinstance(future, Failure):
            try:
                results[index] = future.wait()
            except Exception as error:
                results[index] = _failure(error)
    return results


def _explain(link: Link, failure: Failure) -> str:
    if not failure.answered:
        return f"no answer from {link.worker}: {failure.message}"

    def renumber(match: re.Match[str]) -> str:
        index = int(match[2])
        return f"{match[1]} {link.indices[index]}" if index < len(link.indices) else match[0]

    return f"on {link.worker}: {_NUMBERED.sub(renumber, failure.message)}"


def checked(links: Sequence[Link], results: list[Any], outcome: str = "") -> list[Any]:
    """The results, unless one is a failure. `outcome` ends the message."""
    failed = [pair for pair in zip(links, results, strict=True) if isinstance(pair[1], Failure)]
    if not failed:
        return results
    message = "; ".join([*(_explain(*pair) for pair in failed), *filter(None, [outcome])])
    first: Failure = failed[0][1]
    raise first.kind(message) from (RuntimeError(first.details) if first.details else None)


def build(links: list[Link], plan: Plan, groups: list[list[Group]]) -> tuple[Group, list[Options]]:
    """Fills in the links. Returns the optimizer's defaults and each owner's options."""
    timeout = rpc.get_rpc_timeout() and max(rpc.get_rpc_timeout(), _BUILD_SECONDS)
    replies = checked(links, _call_all(links, _send_python, [(_build, plan, own) for own in groups], timeout))
    for link, reply in zip(links, replies, strict=True):
        link.owner, link.endpoint, link.kernel = reply[:3]
    return replies[0][3], [reply[4] for reply in replies]


def ask(links: list[Link], method: str, edits: Options | None, args: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Calls a method of each `Owner`. A result is a failure, or the method's and the owner's options."""
    calls = [(_serve, link.owner, method, edits, *own) for link, own in zip(links, args, strict=True)]
    return _call_all(links, _send_python, calls)


def _phase(links: list[Link], name: str, context_id: int, edits: Options | None, *args: Any) -> list[Any]:
    if links[0].endpoint is None:
        return ask(links, name, edits, [(context_id, *args)] * len(links))
    return _call_all(links, _send_script, [(link.endpoint, context_id, edits, *args) for link in links], name)


def _who_stepped(links: list[Link], results: list[Any]) -> str:
    stepped, unknown = [], []
    for link, result in zip(links, results, strict=True):
        if not isinstance(result, Failure):
            stepped += [link.worker] if result[0] else []
        elif not result.answered or link.endpoint is None:  # A Python optimizer can fail half-way.
            unknown.append(link.worker)
    if not unknown:
        return f"only {', '.join(stepped)} stepped" if stepped else "no worker stepped"
    return f"{', '.join(stepped) or 'no other worker'} stepped, and {', '.join(unknown)} may or may not have"


def step_all(links: list[Link], context_id: int, edits: Options | None) -> tuple[bool, list[Options]]:
    """Whether the step was applied, and the owners' options where they may have moved."""
    total = None
    if len(links) > 1:
        shares = checked(links, _phase(links, "measure", context_id, edits), "no worker stepped")
        total, edits = sum(share[0] if isinstance(share, tuple) else share for share in shares), None
    results = _phase(links, "step", context_id, edits, total)
    if Failure in map(type, results):
        checked(links, results, _who_stepped(links, results))
    return results[0][0], [options for _, options in results if options is not None]
