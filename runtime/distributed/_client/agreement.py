"""Checks that several servers are one optimizer. See cpp/server/membership.h."""

import hashlib
import json
from typing import NamedTuple

from scriptoptim._optim.settings import ASSIGNABLE, DECLARED
from scriptoptim.distributed._client.connection import Connection, attempt, call_all, succeeded
from scriptoptim.distributed._client.message import Request

_WAY_ON = "connect once with regroup=True to go on with them as they are"


class History(NamedTuple):
    steps: int
    cluster: int
    place: int
    size: int
    base: int
    open: int


def _cluster_id(connections: list[Connection], *more: int) -> int:
    """Not 0, and the same for all the trainers that start together."""
    text = repr([*(connection.identity for connection in connections), *more])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "big") + 1


def _histories(connections: list[Connection]) -> list[History]:
    return [History(*numbers) for numbers in call_all(connections, "history")]


def _check_settings(connections: list[Connection]) -> None:
    descriptions = [json.loads(text) for text in call_all(connections, "describe")]
    for connection, own in zip(connections, descriptions, strict=True):
        if own["server"].get("needs_all_parameters"):
            raise ValueError(
                f"the server at {connection.address} runs {own['rule']}, which takes sums over all "
                "parameters, so it cannot be one of several: serve the whole model from one"
            )
        # These hold for all parts. Rules, options and schedules may differ, as in `combine`.
        for name in ASSIGNABLE:
            first, other = (each.get(name, DECLARED[name].default) for each in (descriptions[0], own))
            if first != other:
                raise ValueError(
                    f"the server at {connections[0].address} has {name}={first}, but the one at "
                    f"{connection.address} has {name}={other}; it holds for all parameters, so save every "
                    "part with the same"
                )


def _wrong_place(connections: list[Connection], histories: list[History]) -> str | None:
    for place, (connection, own) in enumerate(zip(connections, histories, strict=True)):
        if own.cluster and (own.place, own.size) != (place, len(connections)):
            return (
                f"the server at {connection.address} has stepped as server {own.place} of {own.size}, but is "
                f"given as server {place} of {len(connections)}; give the addresses as before"
            )
    return None


def _left_behind(connections: list[Connection], earlier: list[History], later: list[History]) -> str | None:
    """A step is committed only when all have prepared it.

    So however many trainers are stepping, one that any server has taken is, at any later time, taken or open
    on every other.
    """
    taken = [before.steps - now.base for before, now in zip(earlier, later, strict=True)]
    ahead = taken.index(max(taken))
    for connection, own in zip(connections, later, strict=True):
        if own.steps - own.base + own.open < taken[ahead]:
            return (
                f"the server at {connections[ahead].address} is at step {earlier[ahead].steps}, but the one "
                f"at {connection.address} is at step {own.steps}, and has missed "
                f"{taken[ahead] - own.steps + own.base}; restart them from checkpoints of the same step"
            )
    return None


def _strangers(connections: list[Connection], histories: list[History]) -> str | None:
    # One with no cluster may be about to get another trainer's first step.
    first = _cluster_id(connections)
    for connection, own in zip(connections, histories, strict=True):
        if (own.cluster or first) != (histories[0].cluster or first):
            return (
                f"the servers at {connections[0].address} and {connection.address} have not stepped "
                "together; give the addresses of one run"
            )
    return None


def seats(connections: list[Connection], regroup: bool) -> list[list[int]]:
    """Each server's cluster, its place in that and the cluster's size. Raises unless they belong together."""
    size = len(connections)
    if size == 1:
        # One of several may be joined by itself, to be looked at.
        if regroup:
            connections[0].call("regroup", [0, 0, 1])
        return []
    _check_settings(connections)
    earlier, later = _histories(connections), _histories(connections)
    fault = (
        _wrong_place(connections, later)
        or _left_behind(connections, earlier, later)
        or _strangers(connections, later)
    )
    if fault is None:
        return [[later[0].cluster or _cluster_id(connections), place, size] for place in range(size)]
    if not regroup:
        raise ValueError(f"{fault}, or {_WAY_ON}")
    cluster = _cluster_id(connections, *(history.steps for history in later))
    fresh = [[cluster, place, size] for place in range(size)]
    succeeded(attempt(connections, [Request("regroup", seat) for seat in fresh]))
    return fresh
