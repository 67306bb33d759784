"""Plays curves over a run. Sequences, chains and `every` all flatten into one list of stages."""

from scriptoptim.scripted.schedules.checks import check_room, check_state, count_in
from scriptoptim.scripted.schedules.protocols import Curve


class Stage:
    """One curve, in force from step `begin` until just before step `end`.

    Args:
        presets: options that a joining group is given; one entry for each group, or one for all.
        every: steps in an epoch.
        first_epoch: the curve's epoch at step `begin`.
        resets: whether the rate goes back to its base at step `begin`.
        opens: whether the curve acts at step `begin`, and not only after it.
        absolute: whether the curve ignores the present rate, and so can place a group that joins late.
        dictated: the options that the curve sets from its own arguments alone.
    """

    def __init__(
        self,
        curve: Curve,
        presets: list[dict[str, float]],
        begin: int,
        end: int,
        every: int,
        first_epoch: int,
        resets: bool,
        opens: bool,
        absolute: bool,
        dictated: list[str],
    ) -> None:
        self.curve = curve
        self.presets = presets
        self.begin = begin
        self.end = end
        self.every = every
        self.first_epoch = first_epoch
        self.resets = resets
        self.opens = opens
        self.absolute = absolute
        self.dictated = dictated

    def prepare(self, index: int, group: dict[str, float]) -> float:
        """Gives a joining group its presets and returns its base rate."""
        group.update(self.presets[min(index, len(self.presets) - 1)])
        return group.setdefault("initial_lr", group["lr"])

    def covers(self, step: int) -> bool:
        return self.begin <= step and step < self.end

    def move(self, step: int, index: int, base_lr: float, group: dict[str, float]) -> None:
        if step == self.begin and self.resets:
            group["lr"] = base_lr if step > 0 else group["initial_lr"]
        if step > self.begin or self.opens:
            self.curve.move(self.first_epoch + (step - self.begin) // self.every, index, base_lr, group)


class Timeline:
    """A schedule that follows the count of applied steps."""

    def __init__(self, title: str, stages: list[Stage], capacity: int) -> None:
        self.title = title
        self.stages = stages
        self.capacity = capacity
        self.steps = 0
        # Group by group, one for each stage: a later stage may replace the group's `initial_lr`.
        self.base_lrs: list[float] = []

    def name(self) -> str:
        return self.title

    def add_group(self, options: list[dict[str, float]]) -> None:
        check_room(self.title, len(options), self.capacity)
        index, group = len(options) - 1, options[-1]
        lr = group["lr"]
        base_lrs = [stage.prepare(index, group) for stage in self.stages]
        self.keep_groups(index)
        self.base_lrs.extend(base_lrs)
        if self.steps > 0:
            group["lr"] = lr
        for stage, base_lr in zip(self.stages, base_lrs):
            if stage.covers(self.steps) and (stage.absolute or (self.steps == 0 and stage.begin == 0)):
                stage.move(self.steps, index, base_lr, group)

    def keep_groups(self, count: int) -> None:
        self.base_lrs = self.base_lrs[: count * len(self.stages)]

    def follow_initial_rates(self, options: list[dict[str, float]]) -> None:
        """A group's `initial_lr` is its last stage's base, until user code or a wrapper's load edits it."""
        count = len(self.stages)
        for index, group in enumerate(options):
            old = self.base_lrs[(index + 1) * count - 1]
            new = group.get("initial_lr", old)
            if new != old:
                for place in range(index * count, (index + 1) * count):
                    if self.base_lrs[place] == old:
                        self.base_lrs[place] = new

    def advance(self, options: list[dict[str, float]]) -> None:
        self.steps += 1
        self.follow_initial_rates(options)
        for position, stage in enumerate(self.stages):
            if stage.covers(self.steps) and (self.steps - stage.begin) % stage.every == 0:
                for index, group in enumerate(options):
                    stage.move(self.steps, index, self.base_lrs[index * len(self.stages) + position], group)

    def report(self, metric: float, options: list[dict[str, float]]) -> None:
        pass

    def maximizes(self) -> bool:
        return False

    def dictated(self) -> list[str]:
        names: list[str] = []
        for stage in self.stages:
            names.extend(stage.dictated)
        return names

    def get_state(self) -> dict[str, list[float]]:
        return {"steps": [float(self.steps)], "base_lrs": self.base_lrs.copy()}

    def set_state(self, state: dict[str, list[float]]) -> None:
        check_state(self.title, state, self.get_state())
        self.steps = count_in(state, "steps")
        self.base_lrs = state["base_lrs"].copy()
