"""What a schedule was given, in a form that Python and C++ can both fill in."""

from scriptoptim.scripted.schedules.protocols import Function


def shown(value: float) -> str:
    return str(int(value)) if abs(value) < 1e15 and value % 1.0 == 0.0 else str(value)


class Arguments:
    """Those of one schedule, of the class `kind`. An argument that is None is left out.

    Args:
        title: its name in messages and descriptions, which is a subclass's own.
        numbers: a list for each argument, of one entry if it is a plain number.
        per_group: the arguments that were given a list with an entry for each group.
        functions: its `lr_lambda` or `scale_fn`.
        inner: how many `schedulers` it has.
    """

    def __init__(
        self,
        kind: str,
        title: str,
        numbers: dict[str, list[float]],
        words: dict[str, str],
        per_group: list[str],
        functions: list[Function],
        inner: int,
    ) -> None:
        self.kind = kind
        self.title = title
        self.numbers = numbers
        self.words = words
        self.per_group = per_group
        self.functions = functions
        self.inner = inner

    def require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            got = f"'{self.words[name]}'" if name in self.words else f"{self.size(name)} of them"
            if name in self.numbers:
                got = ", ".join([shown(value) for value in self.numbers[name]])
                got = f"[{got}]" if name in self.per_group or name == "milestones" else got
            raise ValueError(f"{self.title}'s {name} must be {wanted}, but got {got}")

    def size(self, name: str) -> int:
        if name in self.numbers:
            return len(self.numbers[name])
        return self.inner if name == "schedulers" else len(self.functions)

    def number(self, name: str) -> float:
        return self.numbers[name][0]

    def positive(self, name: str) -> float:
        self.require(self.number(name) > 0.0, name, "positive")
        return self.number(name)

    def fraction(self, name: str) -> float:
        self.require(self.number(name) >= 0.0 and self.number(name) <= 1.0, name, "in [0, 1]")
        return self.number(name)

    def count(self, name: str, least: int) -> int:
        value = self.number(name)
        whole = value >= least and value < 2.0**62 and value % 1.0 == 0.0
        self.require(whole, name, f"an integer of at least {least}")
        return int(value)

    def choice(self, name: str, known: list[str]) -> str:
        self.require(self.words[name] in known, name, " or ".join([f"'{word}'" for word in known]))
        return self.words[name]

    def first_epoch(self) -> int:
        return self.count("last_epoch", -1) + 1

    def check_resumable(self, groups: list[dict[str, float]], needed: list[str]) -> None:
        if self.first_epoch() > 0:
            for index, group in enumerate(groups):
                for name in needed:
                    if name not in group:
                        raise KeyError(f"{self.title} has a last_epoch, but group {index} has no {name}")

    def capacity(self, groups: int) -> int:
        """Checks the per-group lists against the number of groups, if any. Returns 0 if there is no list."""
        for name in self.per_group:
            self.require(self.size(name) > 0, name, "one value or a list of one for each group")
            self.require(groups == 0 or self.size(name) == groups, name, f"one value or a list of {groups}")
        return groups if len(self.per_group) > 0 else 0
