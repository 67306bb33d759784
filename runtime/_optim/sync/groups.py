"""Keeps the options in `opt.param_groups` in step with the engine."""

import json
from collections.abc import Container
from itertools import compress
from operator import is_, is_not
from typing import Any

from torch import Tensor

from scriptoptim._optim import settings
from scriptoptim._optim.spec import Spec
from scriptoptim._optim.values import Group, Options, changes, identical, is_mutable
from scriptoptim.schedules import Schedule

# In the first group, as JSON: torch.optim's wrappers carry the keys of live groups, and nothing else.
PROGRESS = "scriptoptim_progress"

Progress = dict[str, list[float]]


class Seen:
    """A group as it was when the engine last agreed with it."""

    def __init__(self, group: Group, options: Options) -> None:
        self.group, self.options = group, options
        # None until the engine has them.
        self.params: list[Tensor] | None = None
        self.keys: list[str] = []
        self.values: list[Any] = []
        self.rate: Any = None
        # Whether an option can change while the group still holds the same object.
        self.mutable = True

    def note(self, group: Group) -> None:
        self.group, self.rate = group, group.get("lr")
        self.keys, self.values = list(group), list(group.values())

    def edited(self, group: Group) -> list[str]:
        """The keys whose values may have changed."""
        if (keys := list(group)) != self.keys or self.mutable:
            return keys
        return list(compress(group, map(is_not, group.values(), self.values)))


class Groups:
    """`live` is `opt.param_groups`."""

    def __init__(self, editor: Any, spec: Spec, defaults: Group, live: list[Group]) -> None:
        self.editor, self.spec, self.defaults, self.live = editor, spec, defaults, live
        self.schedule: Schedule | None = None
        self.keys = option_keys(defaults, None)
        self.seen: list[Seen] = []
        self.progress: str | None = None
        # Under a schedule, whether user code has just set every rate to zero. Else, whether no step has come.
        self.zeroed = True

    def settings(self) -> settings.Settings:
        return {"schedule": self.schedule, **settings.decode(self.editor.get_settings())}

    def encode(self, group: Group) -> Options:
        if not settings.NAMES.isdisjoint(group):
            settings.check_group(group, self.settings())
        return self.spec.encode(group, self.keys)

    def note(self, seen: Seen, group: Group) -> None:
        seen.mutable = any(map(is_mutable, map(group.get, self.keys)))
        seen.note(group)

    def _fill(self, group: Group) -> None:
        """A group that user code has put into the list itself may lack options."""
        if not self.defaults.keys() <= group.keys():
            group.update({key: value for key, value in self.defaults.items() if key not in group})

    # From Python to the engine.

    def start_schedule(self, schedule: Schedule | None) -> None:
        """It starts from the groups' present options."""
        keys = option_keys(self.defaults, schedule)
        self.editor.set_schedule(
            schedule and schedule._build([self.spec.encode(group, keys) for group in self.live])
        )
        self.schedule, self.keys, self.seen, self.progress = schedule, keys, [], None
        self.zeroed = self.zeroed and schedule is None
        self.live[0].pop(PROGRESS, None)
        self.add_new()

    def edited(self) -> list[int] | None:
        """The groups whose options may have changed.

        None if their parameters have. It runs before every step.
        """
        if len(self.live) != len(self.seen):
            return None
        found = []
        for index, seen in enumerate(self.seen):
            group, values, known = self.live[index], seen.values, seen.params
            if (
                known is None
                or len(params := group["params"]) != len(known)
                or not all(map(is_, params, known))
            ):
                return None
            if (
                seen.mutable
                or group is not seen.group
                or len(group) != len(values)
                or not all(map(is_, group.values(), values))
            ):
                found.append(index)
        return found

    def add_new(self) -> None:
        """A schedule sets their rates, which the next `pull` shows."""
        added = []
        for group in self.live[len(self.seen) :]:
            self._fill(group)
            added.append(Seen(group, self.encode(group)))
        self.editor.add_groups(len(self.seen), [seen.options for seen in added])
        for seen in added:
            seen.group.pop(PROGRESS, None)
            self.note(seen, seen.group)
        self.seen += added

    def _edits(self, group: Group, seen: Seen, unread: bool) -> tuple[Options, bool]:
        """The options that have changed, and whether one of the group's is mutable."""
        rate = group.get("lr")
        if (
            type(rate) is float and "lr" in seen.options and seen.edited(group) == ["lr"]
        ):  # As a scheduler does.
            return {} if rate == seen.options["lr"] else {"lr": rate}, False
        self._fill(group)
        edited = {key: group[key] for key in seen.edited(group)}
        mutable = any(map(is_mutable, map(edited.get, self.keys.keys() & edited.keys())))
        if unread:
            edited.pop("lr", None)
        return self.spec.codec.edits(seen.options, self.encode(edited), group), mutable

    def push(self, indices: list[int], unread: Container[int]) -> int:
        """Gives the engine what has changed in these groups, and returns how far that has raised its
        revision.

        The rates of the groups in `unread` are left to the GPU that they are on.
        """
        groups, news, mutable, zeroed = self.live, {}, [], 0
        for index in indices:
            group, seen = groups[index], self.seen[index]
            own, is_still_mutable = self._edits(group, seen, index in unread)
            mutable.append(is_still_mutable)
            if own:
                news[index] = own
            zeroed += group.get("lr") is not seen.rate and own.get("lr", seen.options.get("lr")) == 0
        if self.schedule is not None and groups:
            self._push_progress(groups[0])
            self.zeroed = self.zeroed or zeroed == len(groups)
        rise: int = self.editor.change_options(news) if news else 0
        for index, is_still_mutable in zip(indices, mutable, strict=True):
            seen = self.seen[index]
            seen.options.update(news.get(index, ()))
            seen.mutable = is_still_mutable
            seen.note(groups[index])
        return rise

    def push_all(self, unread: Container[int]) -> None:
        """After groups may have come, gone or changed places."""
        groups, all_seen = self.live, self.seen
        for index, group in enumerate(groups):
            if index > 0 or not (all_seen and identical(group["params"], all_seen[0].group["params"])):
                group.pop(PROGRESS, None)
        self.push(list(range(min(len(groups), len(all_seen)))), unread)
        self.add_new()

    def _push_progress(self, group: Group) -> None:
        """A wrapper loads a checkpoint by writing its keys into the groups."""
        text = group.get(PROGRESS, self.progress)
        if text != self.progress:
            own, progress = self.editor.get_progress(), parse_progress(text)
            if (key := "schedule.base_lrs") in own and key in progress:  # Groups may have come or gone since.
                progress[key] = (progress[key] + own[key][len(progress[key]) :])[: len(own[key])]
            self.editor.resume(own | progress)
            self.progress = text
        elif text is not None:
            group[PROGRESS] = text

    # From the engine to Python.

    def pull(self, all_options: list[Options], progress: Progress | None) -> None:
        """Into the groups as they were last seen, wherever those are now."""
        pairs = list(zip(self.seen, all_options, strict=False))
        claims: dict[int, float] = {}
        for seen, options in pairs:
            if seen.mutable:
                self._part_tensors(seen, options, claims)
        for seen, options in pairs:
            self._show(seen, options, progress)
            progress = None

    def _part_tensors(self, seen: Seen, options: Options, claims: dict[int, float]) -> None:
        """Groups go on sharing a tensor only while the engine gives them one value.

        `defaults` keeps the first.
        """
        if options == seen.options and self.schedule is None:
            return
        codec = self.spec.codec
        for name, value in codec.by_name(seen.group, self.keys).items():
            if isinstance(value, Tensor) and name in seen.options:
                first = codec.by_name(self.defaults, self.keys).get(name)
                if id(first) == id(value) and options[name] != seen.options[name]:
                    codec.put(self.defaults, name, value.clone())
                if claims.setdefault(id(value), options[name]) != options[name]:
                    codec.put(seen.group, name, value.clone())

    def _show(self, seen: Seen, options: Options, progress: Progress | None) -> None:
        group, news = seen.group, changes(seen.options, options)
        if not news and progress is None:
            return
        unedited = identical(group.values(), seen.values)
        for name, value in news.items():
            self.spec.codec.decode(group, name, value)
        seen.options.update(news)
        # A text that differs is an edit, which waits to be pushed.
        if progress is not None and group.get(PROGRESS, self.progress) == self.progress:
            self.progress = group[PROGRESS] = _json(progress)
        if unedited:
            seen.note(group)
        elif "lr" in news:
            seen.rate = group["lr"]


def _json(progress: Progress) -> str:
    """As `json.dumps`, which would be a tenth of a small model's step."""
    text = repr(progress)
    return json.dumps(progress) if "inf" in text or "nan" in text else text.replace("'", '"')


def option_keys(defaults: Group, schedule: Schedule | None) -> dict[str, None]:
    return dict.fromkeys([*defaults, *settings.STORAGE, *(schedule._group_keys if schedule else ())])


def parse_progress(text: Any) -> Progress:
    try:
        return {key: list(map(float, values)) for key, values in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"'{PROGRESS}' is {text!r}, but must be what an optimizer has put there") from None
