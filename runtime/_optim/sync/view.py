"""What `opt.state` and the engine last agreed on, and the one path by which any edit reaches the engine.

That path reads the parameters and their entries afresh, builds a new view aside, and then swaps it in.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from scriptoptim._optim.sync import counts
from scriptoptim._optim.sync.addresses import Followed, has_address, overlapping
from scriptoptim._optim.sync.aliases import DIRECT, Direct
from scriptoptim._optim.sync.counts import Copied, counts_of
from scriptoptim._optim.sync.entries import Translator
from scriptoptim._optim.sync.watched import State
from scriptoptim._optim.values import identical
from scriptoptim.scripted.state.arranging import Arrangement

Contents = dict[str, Any]

_serials = itertools.count(1)


class Listing(NamedTuple):
    """The parameters of all groups, in order."""

    params: list[Tensor]
    groups: list[int]
    names: list[str]
    group_count: int
    aliases: Direct


@dataclass
class View:
    table: Tensor
    listing: Listing = field(default_factory=lambda: Listing([], [], [], 0, DIRECT))
    # Where each parameter is first listed, by its id.
    places: dict[int, int] = field(default_factory=dict)
    # For each parameter: the contents of its entry, and whether it shares memory with another.
    shown: list[Contents] = field(default_factory=list)
    tied: list[bool] = field(default_factory=list)
    copied: Copied | None = None

    # How a step notices that the view no longer holds.
    writes: int = -1
    # Plain dicts that user code has put into `opt.state`, and may write to unnoticed.
    unwatched: list[tuple[Contents, Contents]] = field(default_factory=list)
    followed: Followed | None = None
    outlines: list[Any] = field(default_factory=list)

    def has_changed(self) -> bool:
        """In a way that `writes` does not count."""
        if self.followed and self.followed.moved():
            return True
        return not all(identical(entry.values(), shown.values()) for entry, shown in self.unwatched)


def differs(entry: Contents, shown: Contents) -> bool:
    return entry.keys() != shown.keys() or not identical(shown.values(), list(map(entry.get, shown)))


class Rebuild:
    """Building one changes nothing, and raises if an edit is not valid.

    `swap_in` may be run again and again.
    """

    def __init__(
        self,
        old: View,
        listing: Listing,
        state: State,
        translator: Translator,
        native: bool,
        may_be_saved: bool,
        needs_ties: bool,
    ) -> None:
        self.old, self.translator, self.native = old, translator, native
        self.new = new = View(old.table, listing, writes=-1 if translator.has_lists else state.watch.writes)
        params = listing.params
        self.firsts = [new.places.setdefault(id(param), index) for index, param in enumerate(params)]
        self.sources = [old.places.get(id(param), -1) for param in params]
        self.keeps_table = len(params) == len(old.shown) and self.sources == self.firsts
        new.outlines = listing.aliases.outlines(params)
        self._read_entries(state)
        self._sort_counts()
        self._find_edits()
        # The native kernel finds overlaps itself, but a saved engine may be loaded without it.
        self._follow(
            finds_overlaps=may_be_saved or needs_ties or not native, watches_all=needs_ties or not native
        )
        stays = self.keeps_table and listing[1:] == old.listing[1:] and new.outlines == old.outlines
        if not native:  # The portable kernel keeps views of the state, until it gets an arrangement.
            stays = stays and old.followed is not None and not old.followed.moved()
        self.arrangement = None if stays and not self.edits and new.tied == old.tied else self._arrangement()

    def _read_entries(self, state: State) -> None:
        new, taken = self.new, set()
        for index, entry in enumerate(map(state.get, new.listing.params)):
            if entry is None or self.firsts[index] != index:
                new.shown.append({})
                continue
            if id(entry) in taken:
                raise ValueError(f"parameter {index} has another's dict as its state; give it a copy")
            taken.add(id(entry))
            new.shown.append(dict(entry))
            if not state.watches(entry):
                new.unwatched.append((entry, new.shown[index]))

    def _sort_counts(self) -> None:
        """A stray count is no view of its parameter's row, so it holds a value that the engine lacks."""
        names, table, sources = self.translator.counts, self.old.table, self.sources
        self.counts = counts_of(names, enumerate(self.new.shown))
        self.strays = counts.strays(table, self.counts, sources)
        if self.strays:
            counts.check_distinct(names, self.counts)
        moving = self.strays if self.keeps_table else self.counts
        copied = {
            place: count
            for place, count in moving.items()
            if not counts.can_move(count, table, self.keeps_table)
        }
        self.moving = {place: count for place, count in moving.items() if place not in copied}
        self.new.copied = Copied(copied) if copied else None

    def _find_edits(self) -> None:
        old, new, translator = self.old, self.new, self.translator
        self.edits: dict[int, dict[str, Tensor]] = {}
        self.rows: list[list[float]] = []
        with_strays = {index for index, _ in self.strays}
        for index in new.places.values():
            entry, source = new.shown[index], self.sources[index]
            before = old.shown[source] if source >= 0 else {}
            if (
                index in with_strays
                or translator.has_lists
                or (differs(entry, before) and translator.concerns_engine(entry, before))
            ):
                tensors = translator.tensors(entry)
                hidden = bool(tensors) and translator.hides_counts and source >= 0
                self.rows.append(
                    translator.row(entry, tensors, old.table[source, 0].item() if hidden else 0.0)
                )
                self.edits[index] = new.listing.aliases.into_engine(index, new.listing.params[index], tensors)
        # Counts that have left `opt.state` keep their values, which user code may put back later.
        left = (
            set(old.places.values())
            .difference(self.sources)
            .union(self.sources[index] for index in self.edits)
        )
        former = counts_of(translator.counts, ((source, old.shown[source]) for source in left - {-1}))
        staying = set(map(id, self.counts.values())) if former else set()
        self.leaving = [
            count
            for count in former.values()
            if id(count) not in staying and counts.lies_in(old.table, count)
        ]

    def _follow(self, finds_overlaps: bool, watches_all: bool) -> None:
        new, params = self.new, self.new.listing.params
        tied = {first for index, first in enumerate(self.firsts) if first != index}
        self.lazy: list[Tensor] = list(filter(is_lazy, params))
        # The tensors on whose addresses the view rests.
        self.tensors = list(self.counts.values())
        if finds_overlaps:
            owned = [(index, params[index]) for index in new.places.values() if has_address(params[index])]
            keys = self.translator.keys
            for index, entry in enumerate(new.shown):
                owned += [
                    (index, value) for key, value in entry.items() if key in keys and has_address(value)
                ]
            tied |= overlapping(owned)
            self.tensors += [tensor for index, tensor in owned if index in tied or watches_all]
        new.tied = [first in tied for first in self.firsts]

    def _arrangement(self) -> Arrangement:
        params, groups, names, group_count, aliases = self.new.listing
        rows = torch.tensor(self.rows, dtype=torch.float64, device="cpu")
        stepped, shards = aliases.stepped(params), aliases.shards(params)
        return Arrangement(
            next(_serials),
            stepped,
            self.firsts,
            groups,
            names,
            self.new.tied,
            shards,
            group_count,
            self.sources,
            self.edits,
            rows,
            self.keeps_table,
        )

    def swap_in(self, editor: Any) -> View:
        """The native kernel compares addresses far faster than Python."""
        new, native = self.new, self.native
        for count in self.leaving:
            count.data = count.clone()
        if self.arrangement is not None:
            with torch._C.DisableTorchFunctionSubclass():  # A lazy parameter refuses to be an argument.
                new.table = editor.arrange(self.arrangement)
        counts.make_views(new.table, self.moving)
        editor.watch(self.tensors if native else [])
        new.followed = None if native and not self.lazy else Followed(self.tensors, self.lazy)
        return new
