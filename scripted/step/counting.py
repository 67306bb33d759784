"""For rules whose references count steps by the group: keeps the counts of a group's parameters equal."""

from torch import Tensor

from scriptoptim.scripted.state.store import Store


def count_idle(store: Store, grads: list[Tensor | None]) -> None:
    """After a step, for the parameters that had no gradient. Only a GPU may know whether it has counted."""
    stepped = [-1] * len(store.options)
    for index, grad in enumerate(grads):
        if grad is not None:
            stepped[store.groups[index]] = store.firsts[index]
    for index, grad in enumerate(grads):
        if grad is None and store.firsts[index] == index:
            count, other = store.scalars[index][0], stepped[store.groups[index]]
            count.copy_(count + 1.0 if other < 0 else store.scalars[other][0])


def catch_up(store: Store, indices: list[int]) -> None:
    """Before their first state is made. A checkpoint has no count for a parameter without state."""
    counts: list[float] = store.scalars.select(1, 0).tolist()
    most = [0.0] * len(store.options)
    for group, count in zip(store.groups, counts):
        most[group] = max(most[group], count)
    for index in indices:
        if len(store.state[index]) == 0 and counts[index] != most[store.groups[index]]:
            store.scalars[index][0].fill_(most[store.groups[index]])
