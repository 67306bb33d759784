"""Times contestants in turn, so that a drift in the machine's speed touches them all alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Row = dict[str, Any]


def row(case: str, ours: float, peers: dict[str, float], target: float | None, **more: Any) -> Row:
    """Ours against the fastest of the peers."""
    peer = min(peers, key=peers.__getitem__)
    result = {
        "case": case,
        "threads": torch.get_num_threads(),
        "ours": ours,
        "peer": peer,
        "theirs": peers[peer],
    }
    return {**result, "ratio": peers[peer] / ours, "target": target, **more}


def _seconds(call: Callable[[], object], repeats: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def medians(calls: dict[str, Callable[[], object]], rounds: int = 9) -> dict[str, float]:
    """Seconds per call. A turn lasts about 20 ms, and calls of over 0.3 s sit out all but three rounds."""
    first = {name: _seconds(call, 1) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name, call in calls.items():
            if first[name] > 0.3:
                if turn % (rounds // 2) == 0 and turn > 0:
                    times[name].append(_seconds(call, 1))
                elif turn == 0:
                    times[name].append(first[name])
                continue
            if first[name] < 0.02:  # The others have emptied the caches.
                first[name] = min(first[name], _seconds(call, 1))
            times[name].append(_seconds(call, max(1, int(0.02 / first[name]))))
    return {name: statistics.median(seconds) for name, seconds in times.items()}
