"""Keeps `opt.state` in step with the engine.

An edit of a dict is noticed as it is made. An edit of a tensor, such as assigning `.data`, is not, so every
step compares the addresses of those tensors that a program has had, where no kernel would look itself.
"""

import threading
from collections.abc import Collection, Iterator, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from scriptoptim._optim import coded
from scriptoptim._optim.counts import Counts, Place
from scriptoptim._optim.entries import Entries
from scriptoptim._optim.moves import Moves
from scriptoptim._optim.overlap import has_address, overlapping
from scriptoptim._optim.watched import Entry, Resting, State, Unread, Watch, peek
from scriptoptim.scripted.batch import Traits, is_elementwise


def identical(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def _differs(entry: Mapping[str, Any] | None, shown: dict[str, Any]) -> bool:
    if entry is None:
        return bool(shown)
    return entry.keys() != shown.keys() or any(entry[key] is not value for key, value in shown.items())


class States:
    """Lists have one item for each of the engine's parameters. Methods are called under `lock`."""

    def __init__(self, engine: Any, traits: Traits, entries: Entries, lock: "threading.RLock") -> None:
        self.engine, self.traits, self.entries, self.lock = engine, traits, entries, lock
        self.native = False
        self.watch = Watch(self._open)
        self.state = self.replace({})
        self.keys = {"master_param", *entries.keys}
        self.counts = Counts(traits.scalar_names if entries.shows_scalars_as == "tensors" else [])
        self.copies_scalars = entries.shows_scalars_as == "ints"
        self.params: list[Tensor] = []
        # Where each parameter is first listed, by its id.
        self.places: dict[int, int] = {}
        # Each entry, and its contents when the engine last agreed with it.
        self.held: list[Any] = []
        self.shown: list[dict[str, Any]] = []
        # Plain dicts that a program has put into `state`, and may still write to unnoticed.
        self.unwatched: list[tuple[dict[str, Any], list[Any]]] = []
        # Whether a state dict has handed out the tensors of the unread entries too.
        self.all_lent = False
        # What a step looks at, and whether that must be chosen anew.
        self.moves, self.stale = Moves(), False
        # The engine's revision at which its tensors were last shown.
        self.revision = -1

    def replace(self, state: dict[Any, Any]) -> State:
        self.state = State(dict, state)
        self.state.watch = self.watch
        self.watch.edited = True
        return self.state

    # From Python to the engine.

    def has_edits(self) -> bool:
        unwatched = self.unwatched
        return self.watch.edited or (
            bool(unwatched) and not all(identical(entry.values(), values) for entry, values in unwatched)
        )

    def edits(self) -> dict[int, dict[str, Any]]:
        """The entries that are not what the engine last agreed with."""
        found = list(map(self.state.get, self.params))
        edits, seen = {}, set()
        for index in self.places.values():
            entry = found[index]
            if entry is not None:
                if id(entry) in seen:
                    raise ValueError(f"parameter {index} has another's dict as its state; give it a copy")
                seen.add(id(entry))
            untouched = entry is self.held[index] and isinstance(entry, Resting)
            if not untouched and _differs(entry, self.shown[index]):
                edits[index] = {} if entry is None else dict(entry)
        self.stale = self.stale or not identical(found, self.held)
        self.held = found
        return edits

    def tensors_of(self, entry: dict[str, Any]) -> dict[str, Tensor]:
        """What the engine keeps of an entry, under the engine's names."""
        return coded.as_stored(self.entries.tensors(entry, self.keys), self.keys)

    def scalars_of(self, entry: dict[str, Any], tensors: dict[str, Tensor], count: float) -> list[float]:
        """`count` stands in for one that entries hide, since the random bits follow from it."""
        scalars = self.entries.scalars(self.traits, {**tensors, **entry})
        if self.entries.shows_scalars_as == "hidden":
            given = entry.get("step")
            scalars[0] = (
                float(given) if isinstance(given, Tensor) and given.dim() == 0 else scalars[0] or count
            )
        return scalars

    def adopt(self, edits: dict[int, dict[str, Any]], with_scalars: bool = True) -> None:
        tensors, scalars = {}, []
        for index, entry in edits.items():
            own, shown = self.entries.tensors(entry, self.keys), self.shown[index]
            names = (*self.traits.scalar_names, *own, *self.entries.tensors(shown, self.keys))
            if any(entry.get(name) is not shown.get(name) for name in names):
                tensors[index] = coded.as_stored(own, self.keys)
                hidden = bool(own) and self.entries.shows_scalars_as == "hidden" and with_scalars
                count = self.counts.table[index, 0].item() if hidden else 0.0
                scalars.append(self.scalars_of(entry, tensors[index], count))
        for index in tensors:
            staying = dict(self.counts.of(index, edits[index]))
            old = self.counts.of(index, self.shown[index])
            self.counts.release((place, count) for place, count in old if staying.get(place) is not count)
        if tensors:
            self.stale = True
            rows = torch.tensor(scalars, dtype=torch.float64, device="cpu") if with_scalars else None
            self.engine._adopt(tensors, rows)
        for index, entry in edits.items():
            self.shown[index] = entry
        self._note_unwatched()
        self.watch.edited = False

    def _note_unwatched(self) -> None:
        self.unwatched = [
            (entry, list(entry.values()))
            for entry in self.held
            if entry is not None and not (isinstance(entry, Entry) and entry.watch is self.watch)
        ]

    def arrange(self, params: list[Tensor], *layout: Any) -> None:
        """Gives the engine these parameters. Those that it had keep their state."""
        places: dict[int, int] = {}
        firsts = [places.setdefault(id(param), index) for index, param in enumerate(params)]
        old_places, held, shown = self.places, self.held, self.shown
        rows = {old_places[key]: index for key, index in places.items() if key in old_places}
        sources = [-1] * len(params)
        for old, index in rows.items():
            sources[index] = old
        self.counts.write()
        for old in old_places.values():
            if old not in rows:
                self.counts.release(self.counts.of(old, shown[old]))
        # If what follows is interrupted, the next attempt takes all the state from the entries.
        self.params, self.places, self.held, self.shown = [], {}, [], []
        self.watch.edited = self.stale = True
        with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter refuses to be an argument.
            table = self.engine._set_params(params, sources, firsts, *layout)
        self.all_lent = self.all_lent or self.counts.is_shared()
        self.counts.move(table, (count for old in rows for count in self.counts.of(old, shown[old])), rows)
        self.held = [held[old] if old >= 0 else None for old in sources]
        self.shown = [shown[old] if old >= 0 else {} for old in sources]
        self.params, self.places = params, places

    def has_moves(self) -> bool:
        return self.stale or self.moves.found(self.held, not (self.unwatched or self.counts.apart))

    def _lent(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in self.places.values():
            if self.shown[index] and (self.all_lent or type(self.held[index]) is not Unread):
                yield index, self.shown[index]

    def follow_moves(self) -> None:
        """Tells the engine what has moved or overlaps, and chooses the tensors to look at from now on."""
        if self.moves.state.moved():
            self.engine._distrust_state()
        counts: list[tuple[Place, Tensor]] = []
        state: list[tuple[int, Tensor]] = []
        for index, entry in self._lent():
            counts += self.counts.of(index, entry)
            state += [
                (index, value) for key, value in entry.items() if key in self.keys and has_address(value)
            ]
        self.counts.tie(counts)
        params = [(index, param) for index, param in enumerate(self.params) if has_address(param)]
        lazy = list(filter(is_lazy, self.params)) if len(params) < len(self.params) else []
        tied = overlapping(params + state)
        if len(self.places) < len(self.params):
            repeated = {
                id(param) for index, param in enumerate(self.params) if self.places[id(param)] != index
            }
            tied.update(index for index, param in enumerate(self.params) if id(param) in repeated)
        self.engine._set_tied([index in tied for index in range(len(self.params))])
        if self.native:  # It looks at the tensors that it steps.
            state, params = (
                [(index, tensor) for index, tensor in owned if index in tied or not tensor.is_cpu]
                for owned in (state, params)
            )
        self.moves = Moves(params, state, counts, lazy)
        self.stale = False

    # From the engine to Python.

    def _open(self, entry: Entry) -> None:
        """Runs when a program uses a resting entry."""
        with self.lock:
            if type(entry) is Unread:
                self._unpool(peek(entry))
                self.stale = True
            entry.__class__, self.moves.resting = Entry, False

    def _unpool(self, entry: dict[str, Any]) -> None:
        """The portable kernel lays small state side by side, where resizing one would overrun the next."""
        pooled = [
            value
            for key, value in entry.items()
            if key in self.keys and has_address(value) and value.untyped_storage().nbytes() > value.nbytes
            if not (value.is_cpu and value.is_shared())
        ]
        if pooled and is_elementwise(self.traits):
            with torch.inference_mode(any(map(Tensor.is_inference, pooled))):
                self.engine._unpool(pooled)

    def lend_all(self, state: dict[Any, Any]) -> None:
        """Makes the entries of a state dict plain copies. Their tensors are still the live ones."""
        unedited = dict(zip(map(id, self.held), self.shown, strict=True))
        for key, entry in state.items():
            if isinstance(entry, Resting) and id(entry) in unedited:
                state[key] = unedited[id(entry)].copy()  # Much quicker than looking through the entry.
            elif isinstance(entry, dict):
                state[key] = peek(entry)
        self.stale, self.all_lent, self.moves.resting = self.stale or not self.all_lent, True, False

    def new_entry(self, index: int, contents: dict[str, Any]) -> None:
        entry = Unread(contents)
        entry.watch = self.watch
        dict.__setitem__(self.state, self.params[index], entry)
        self.held[index] = entry

    def start_over(self, notes: list[dict[str, Any]], loose: dict[Any, Any]) -> None:
        """After a load: the next `pull` shows the engine's state beside these keys that are not its own."""
        dict.clear(self.state)
        self.held, self.shown = [None] * len(self.params), [{} for _ in self.params]
        for index in self.places.values():
            if notes[index]:
                self.new_entry(index, notes[index])
                self.shown[index] = dict(notes[index])
        dict.update(self.state, loose)
        self.counts.apart, self.unwatched, self.moves = {}, [], Moves()
        self.revision, self.watch.edited, self.all_lent, self.stale = -1, False, False, True

    def pull(self, revision: int) -> bool:
        """Leaves alone the entries that a program has edited since the last push. True if there is none."""
        edited = self.has_edits()
        all_tensors, table = self.engine._get_tensors(self.revision)
        renewed = table is not self.counts.table
        if renewed:
            all_tensors, table = self.engine._get_tensors(-1)
            self.counts.apart = {}
        self._thaw(all_tensors)
        steps = table[:, 0].tolist() if all_tensors else []
        old_table, self.counts.table = self.counts.table, table
        whole = True
        try:
            for index, tensors in all_tensors.items():
                if edited and self._is_edited(index):
                    whole = False
                elif tensors or steps[index] > 0 or self.shown[index]:
                    self._show(index, tensors, steps[index], renewed)
        except BaseException:
            self.counts.table = old_table
            raise
        if whole:
            self.revision = revision
        if self.unwatched and all_tensors:
            self._note_unwatched()
            self.watch.edited = edited
        return whole

    def _thaw(self, all_tensors: dict[int, dict[str, Tensor]]) -> None:
        """Replaces state that was made in inference mode, which a program could not write outside it."""
        frozen = {
            index: {key: value.clone() if value.is_inference() else value for key, value in tensors.items()}
            for index, tensors in all_tensors.items()
            if any(map(Tensor.is_inference, tensors.values()))
        }
        if frozen:
            self.engine._adopt(frozen, None)
            all_tensors.update(frozen)

    def _is_edited(self, index: int) -> bool:
        entry = self.state.get(self.params[index])
        return entry is not self.held[index] or (
            not isinstance(entry, Resting) and _differs(entry, self.shown[index])
        )

    def _show(self, index: int, tensors: dict[str, Tensor], step: float, renewed: bool) -> None:
        self.keys.update(tensors)
        tensors = coded.as_shown(tensors)
        self.keys.update(tensors)
        shown, news = self.shown[index], {}
        if tensors or step > 0 or ("step" in shown and not renewed):
            for column, name in enumerate(self.counts.names):
                keeps = not renewed and isinstance(shown.get(name), Tensor)
                news[name] = shown[name] if keeps else self.counts.cell((index, column))
            if self.copies_scalars:
                news["step"] = int(step)
        scalars = ("step",) if self.copies_scalars else self.counts.names
        news.update(self.entries.show(tensors))
        contents = {key: value for key, value in shown.items() if key not in self.keys and key not in scalars}
        contents = {**news, **contents}
        entry = self.held[index]
        if entry is None:
            if contents:
                self.new_entry(index, contents)
        else:
            if type(entry) is not Unread:
                self._unpool({key: value for key, value in news.items() if shown.get(key) is not value})
            own = dict if isinstance(entry, Entry) and entry.watch is self.watch else type(entry)
            for key in shown.keys() - contents.keys():
                own.pop(entry, key, None)
            own.update(entry, contents)
        self.shown[index] = contents
        self.stale = self.stale or self.all_lent or type(self.held[index]) is not Unread

    def copy_scalars(self) -> None:
        """For the entries that do not hold views of the table."""
        self.counts.write()
        if self.copies_scalars:
            edited = self.has_edits()
            for index, step in enumerate(self.counts.table[:, 0].tolist()):
                shown = self.shown[index]
                if shown.get("step", step) != step and not (edited and self._is_edited(index)):
                    shown["step"] = int(step)
                    dict.__setitem__(self.held[index], "step", shown["step"])
            if self.unwatched:
                self._note_unwatched()
                self.watch.edited = edited
