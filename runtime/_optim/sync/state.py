"""Keeps `opt.state` in step with the engine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from scriptoptim._optim.sync.counts import cell, counts_of
from scriptoptim._optim.sync.entries import Translator
from scriptoptim._optim.sync.interrupts import to_the_end
from scriptoptim._optim.sync.view import Contents, Listing, Rebuild, View, differs
from scriptoptim._optim.sync.watched import State, Watch


class States:
    """Its methods are called under the optimizer's lock, and outside inference mode."""

    def __init__(self, editor: Any, translator: Translator) -> None:
        self.editor, self.translator = editor, translator
        self.state = State(dict)
        self.state.watch = Watch()
        self.view = View(editor.get_tensors(0)[1])
        # The engine's revision at which its tensors were last shown.
        self.revision = -1

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """`opt.state = entries`. Whoever has kept the old mapping keeps its entries."""
        state = State(dict, entries)
        state.watch = self.state.watch
        state.watch.writes += 1
        self.state = state

    def rebuild(self, listing: Listing, native: bool, may_be_saved: bool, needs_ties: bool) -> None:
        if copied := self.view.copied:
            copied.read(self.view.table)
        rebuild = Rebuild(self.view, listing, self.state, self.translator, native, may_be_saved, needs_ties)
        to_the_end(lambda: setattr(self, "view", rebuild.swap_in(self.editor)))

    def start_over(self, notes: list[Contents], loose: dict[Any, Any]) -> None:
        """After a load: the next `pull` shows the engine's state beside these keys, which are not its own."""
        view = self.view
        dict.clear(self.state)
        for param, own in zip(view.listing.params, notes, strict=True):
            if own:
                dict.__setitem__(self.state, param, self.state.new_entry(own))
        dict.update(self.state, loose)
        self.view, self.revision = (
            replace(view, shown=notes.copy(), copied=None, unwatched=[], writes=self.state.watch.writes),
            -1,
        )

    def pull(self, revision: int, watches_only_counts: bool) -> bool:
        """Shows the engine's new tensors. False if it had to leave out an entry that user code has edited."""
        view = self.view
        all_tensors, table = self.editor.get_tensors(self.revision)
        is_new = table is not view.table
        if is_new and self.revision >= 0:
            all_tensors, table = self.editor.get_tensors(-1)
        rows = table.tolist() if all_tensors else []
        # Counts in the old table stay as they are: a state dict may hold them.
        cells = table.view(-1).unbind() if is_new and self.translator.counts else None
        updates, whole = [], True
        for index, tensors in all_tensors.items():
            entry, shown = self.state.get(view.listing.params[index]), view.shown[index]
            if (shown or entry) and differs(entry or {}, shown):
                whole = False
            elif tensors or shown or rows[index][0] > 0:
                contents = self._contents(index, tensors, table, rows[index][0], cells)
                if differs(contents, shown) if shown else contents:
                    updates.append((index, entry, contents))

        still_holds = watches_only_counts and (is_new or not self.editor.has_moved())

        def swap_in() -> None:
            for index, entry, contents in updates:
                self._put(view.listing.params[index], entry, contents)
                view.shown[index] = contents
            if is_new:
                view.copied, view.table = None, table
            if updates and still_holds:
                self.editor.watch(list(counts_of(self.translator.counts, enumerate(view.shown)).values()))
            elif updates or is_new:  # The next step looks at everything again.
                view.writes, view.followed = -1, None
            if whole:
                self.revision = revision

        to_the_end(swap_in)
        return whole

    def _contents(
        self,
        index: int,
        tensors: dict[str, Tensor],
        table: Tensor,
        step: float,
        cells: tuple[Tensor, ...] | None,
    ) -> Contents:
        translator, listing, shown = self.translator, self.view.listing, self.view.shown[index]
        contents: Contents = {}
        if tensors or step > 0 or ("step" in shown and table is self.view.table):
            for column, name in enumerate(translator.counts):
                if cells is not None:
                    contents[name] = cells[index * table.size(1) + column]
                else:
                    contents[name] = (
                        shown[name] if isinstance(shown.get(name), Tensor) else cell(table, (index, column))
                    )
            if translator.copies_counts:
                contents["step"] = int(step)
        contents.update(translator.show(listing.aliases.out_of_engine(index, listing.params[index], tensors)))
        scalars = translator.counts if translator.hides_counts else translator.traits.scalar_names
        if shown:
            contents.update(
                (key, value)
                for key, value in shown.items()
                if key not in translator.keys and key not in scalars
            )
        return contents

    def _put(self, param: Tensor, entry: Any, contents: Contents) -> None:
        if entry is None:
            dict.__setitem__(self.state, param, self.state.new_entry(contents))
        else:
            unnoticed = dict if self.state.watches(entry) else type(entry)
            for key in entry.keys() - contents.keys():
                unnoticed.__delitem__(entry, key)
            unnoticed.update(entry, contents)

    def copy_counts(self) -> None:
        """For the entries that do not hold views of the table."""
        view = self.view
        if view.copied:
            view.copied.write(view.table)
        if self.translator.copies_counts:
            for param, shown, step in zip(
                view.listing.params, view.shown, view.table[:, 0].tolist(), strict=True
            ):
                if (
                    shown.get("step", step) != step
                    and (entry := self.state.get(param, {})).get("step") is shown["step"]
                ):
                    dict.__setitem__(entry, "step", count := int(step))
                    shown["step"] = count
