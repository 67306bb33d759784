"""Keeps the options in `opt.param_groups` in step with the engine."""

import json
from itertools import compress
from operator import is_, is_not
from typing import Any

from torch import Tensor

from scriptoptim._optim import settings
from scriptoptim._optim.options import STORAGE, Codec, Group, is_mutable, same
from scriptoptim._optim.settings import Settings

# In the first group, as JSON: torch.optim's wrappers carry the keys of live groups, and nothing else.
PROGRESS = "scriptoptim_progress"

Options = dict[str, float]
Progress = dict[str, list[float]]


class Seen:
    """A group as it was when the engine last agreed with it."""

    def __init__(self, group: Group, options: Options) -> None:
        self.group, self.options = group, options
        self.params: list[Tensor] = []
        self.values: list[Any] = []
        self.rate: Any = None
        # Whether an option can change while the group still holds the same object.
        self.mutable = False

    def note(self, group: Group) -> None:
        self.group, self.values, self.rate = group, list(group.values()), group.get("lr")

    def edited(self, group: Group) -> list[str]:
        """The keys whose values may have changed."""
        if self.mutable or len(group) != len(self.values):
            return list(group)
        return list(compress(group, map(is_not, group.values(), self.values)))

    def holds_for(self, group: Group) -> bool:
        return len(group) == len(self.values) and all(map(is_, group.values(), self.values))


def _news(known: Options, options: Options) -> Options:
    old = known.get
    return {name: new for name, new in options.items() if old(name) != new and not same(old(name), new)}


class Groups:
    """A method that changes the engine returns how far it has raised the engine's revision."""

    def __init__(self, engine: Any, codec: Codec, defaults: Group, settings: Settings) -> None:
        self.engine, self.codec, self.defaults, self.settings = engine, codec, defaults, settings
        self.keys = dict.fromkeys(option_keys(defaults, settings))
        self.seen: list[Seen] = []
        self.progress: str | None = None
        # Whether a program has set every rate to zero under a schedule, since the last step.
        self.zeroed = False
        # The groups whose rate a push leaves to the GPU that it is on, since reading it would wait.
        self.unread: set[int] = set()

    def encode(self, group: Group) -> Options:
        settings.check_group(group, self.settings)
        return self.codec.encode(group, self.keys)

    def note(self, seen: Seen, group: Group) -> None:
        seen.mutable = any(map(is_mutable, map(group.get, self.keys)))
        seen.note(group)

    def _fill(self, group: Group) -> None:
        """A group that a program has put into the list itself may lack options."""
        if not self.defaults.keys() <= group.keys():
            group.update({key: value for key, value in self.defaults.items() if key not in group})

    # From Python to the engine.

    def add(self, group: Group) -> int:
        self._fill(group)
        seen = Seen(group, self.encode(group))
        options = self.engine._add_group(seen.options)
        self.seen.append(seen)
        group.pop(PROGRESS, None)
        self.note(seen, group)
        if options is not None:
            self._show(group, seen, options, None)
            first = self.seen[0]
            self._show(first.group, first, first.options, self.engine._get_progress())
        return 1

    def _edits(self, group: Group, seen: Seen, unread: bool) -> tuple[Options, bool]:
        """The options that have changed, and whether one of the group's is mutable."""
        rate = group.get("lr")
        if type(rate) is float and not unread and seen.edited(group) == ["lr"]:  # As a scheduler does.
            return {} if rate == seen.options.get("lr") else self.codec.encode_one("lr", rate), False
        self._fill(group)
        edited = {key: group[key] for key in seen.edited(group)}
        mutable = any(map(is_mutable, map(edited.get, self.keys.keys() & edited.keys())))
        if unread:
            edited.pop("lr", None)
        dropped = {name: 0.0 for name in STORAGE if name in seen.options and name not in group}
        return _news(seen.options, self.encode(edited) | dropped), mutable

    def push(self, groups: list[Group], indices: list[int]) -> int:
        """Gives the engine what has changed in these groups."""
        changes, mutable, zeroed = {}, [], 0
        for index in indices:
            group, seen = groups[index], self.seen[index]
            news, is_still_mutable = self._edits(group, seen, index in self.unread)
            mutable.append(is_still_mutable)
            if news:
                changes[index] = news
            zeroed += group.get("lr") is not seen.rate and news.get("lr", seen.options.get("lr")) == 0
        if self.settings.schedule is not None and groups:
            self._push_progress(groups[0])
            self.zeroed = self.zeroed or zeroed == len(groups)
        rise: int = self.engine._change_options(changes) if changes else 0
        for index, is_still_mutable in zip(indices, mutable, strict=True):
            seen = self.seen[index]
            seen.options.update(changes.get(index, ()))
            seen.mutable = is_still_mutable
            seen.note(groups[index])
        return rise

    def _push_progress(self, group: Group) -> None:
        """A wrapper loads a checkpoint by writing its keys into the groups."""
        text = group.setdefault(PROGRESS, self.progress)
        if text != self.progress:
            own, progress = self.engine._get_progress(), parse_progress(text)
            if (key := "schedule.base_lrs") in own and key in progress:  # Groups may have come or gone since.
                progress[key] = (progress[key] + own[key][len(progress[key]) :])[: len(own[key])]
            self.engine._resume(None, own | progress)
            self.progress = text

    # From the engine to Python.

    def pull(self, groups: list[Group], all_options: list[Options], progress: Progress | None) -> None:
        for group, seen, options in zip(groups, self.seen, all_options, strict=False):
            self._show(group, seen, options, progress)
            progress = None

    def _show(self, group: Group, seen: Seen, options: Options, progress: Progress | None) -> None:
        changes = _news(seen.options, options)
        if not changes and progress is None:
            return
        unedited = seen.holds_for(group)
        for name, value in changes.items():
            self.codec.decode_one(group, name, value)
        seen.options.update(changes)
        # A text that differs is an edit, which waits to be pushed.
        if progress is not None and group.get(PROGRESS, self.progress) == self.progress:
            self.progress = group[PROGRESS] = _json(progress)
        if unedited:
            seen.note(group)
        elif "lr" in changes:
            seen.rate = group["lr"]


def _json(progress: Progress) -> str:
    """As `json.dumps`, which would be a tenth of a small model's step."""
    text = repr(progress)
    return json.dumps(progress) if "inf" in text or "nan" in text else text.replace("'", '"')


def option_keys(defaults: Group, settings: Settings) -> list[str]:
    return [*defaults, *STORAGE, *(settings.schedule._group_keys if settings.schedule else ())]


def parse_progress(text: Any) -> Progress:
    try:
        return {key: list(map(float, values)) for key, values in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"'{PROGRESS}' is {text!r}, but must be what an optimizer has put there") from None
