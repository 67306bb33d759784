"""Which entries a parameter's state has. A rule declares them through `init`, which is asked once."""

from typing import NamedTuple

import torch
from torch import Tensor

from scriptoptim.scripted.batch import is_elementwise
from scriptoptim.scripted.jit import interface
from scriptoptim.scripted.protocols import Protocol, Rule
from scriptoptim.scripted.state.codes import is_worth_coding, scale_key
from scriptoptim.scripted.state.shards import own_shape
from scriptoptim.scripted.state.store import Store
from scriptoptim.scripted.tensors import as_real, is_half, widened


class Entry(NamedTuple):
    name: str
    # None for the parameter's own.
    shape: list[int] | None
    dtype: torch.dtype
    device: torch.device
    # The dtype of its 8-bit codes, for a parameter that is large enough. Otherwise `dtype` again.
    coded: torch.dtype
    # Whether the rule sees it as floats, so that it may be stored in another format.
    convertible: bool


def shape_of(entry: Entry, param: Tensor) -> list[int]:
    shape = entry.shape
    return list(param.size()) if shape is None else shape


def dtype_of(entry: Entry, store: Store, index: int) -> torch.dtype:
    if entry.coded == entry.dtype:
        return entry.dtype
    shard = store.shards.get(index)
    codable = is_worth_coding(list(store.params[index].size())) if shard is None else shard.codable
    return entry.coded if codable else entry.dtype


def state_bits(options: dict[str, float]) -> int:
    """`state_dtype`, with 0 for None."""
    return int(options.get("state_dtype", 0.0))


def _cancels(store: Store, state: dict[str, Tensor], key: str) -> bool:
    return key in store.traits.cancelling and all([name in state for name in store.traits.cancelling])


def first_state(store: Store, rule: Rule, param: Tensor, options: dict[str, float]) -> dict[str, Tensor]:
    """What `init` makes, before `state_dtype` narrows it."""
    mastered = store.settings["master_weights"] != 0.0 and is_half(param)
    weights = widened(param.detach()) if mastered or state_bits(options) != 0 else param.detach()
    state = rule.init(as_real(weights), options).copy()
    doubles = param.dtype == torch.float64 or param.dtype == torch.complex128
    for key, value in state.items():
        if store.traits.copies_first_state or not is_elementwise(store.traits):
            # What `init` builds from constants alone is built once and returned every time.
            value = value.clone()
        if value.dtype == torch.float32 and doubles and is_elementwise(store.traits):
            value = value.double()  # float32 state is there to be wider than a half, never narrower.
        if options.get("stochastic_rounding", 0.0) != 0.0 and _cancels(store, state, key):
            value = widened(value)
        state[key] = torch.view_as_complex(value.contiguous()) if param.is_complex() else value
    if mastered:
        state["master_param"] = weights
    return state


def _work_out(store: Store, rule: Rule, param: Tensor, options: dict[str, float]) -> list[Entry]:
    if is_elementwise(store.traits):  # Its state has the parameter's shape, so one element tells all.
        param = param.detach().new_ones([1] * param.dim())
    entries: list[Entry] = []
    state, traits, bits = first_state(store, rule, param, options), store.traits, state_bits(options)
    for key, value in state.items():
        shape: list[int] | None = None
        if not value.is_same_size(param):
            shape = list(value.size())
        convertible = value.is_floating_point()
        stays_wide = key in traits.weights or key == "master_param" or _cancels(store, state, key)
        dtype, coded = value.dtype, value.dtype
        if bits != 0 and convertible and shape is None and not stays_wide:
            if bits != 8:
                dtype = torch.bfloat16 if bits == 16 else torch.float32
                coded = dtype
            elif scale_key(key) not in state:
                coded = torch.uint8 if key in traits.never_negative else torch.int8
        entries.append(Entry(key, shape, dtype, value.device, coded, convertible))
    return entries


@interface
class Source(Protocol):
    """`FromInit`, so that it is not inlined into every method that may want a schema."""

    def entries(self, store: Store, rule: Rule, param: Tensor, options: dict[str, float]) -> list[Entry]:
        pass


class FromInit:
    def __init__(self) -> None:
        pass

    def entries(self, store: Store, rule: Rule, param: Tensor, options: dict[str, float]) -> list[Entry]:
        return _work_out(store, rule, param, options)


def _source() -> Source:
    return FromInit()


class Schemas:
    """The entries for each kind of parameter and options that has been met."""

    def __init__(self) -> None:
        known: dict[str, list[Entry]] = {}
        known.clear()  # Unless it is written here, the compiler makes it a constant that all engines share.
        self.known = known
        self.source = _source()

    def of(self, store: Store, rule: Rule, index: int, options: dict[str, float]) -> list[Entry]:
        entries, shard = self.of_whole(store, rule, index, options), store.shards.get(index)
        if shard is not None:
            entries = entries.copy()
            for place, entry in enumerate(entries):
                shape = entry.shape
                if shape is not None:
                    own = own_shape(shard, store.params[index], entry.name, shape)
                    entries[place] = Entry(
                        entry.name, own, entry.dtype, entry.device, entry.coded, entry.convertible
                    )
        return entries

    def of_whole(self, store: Store, rule: Rule, index: int, options: dict[str, float]) -> list[Entry]:
        """A shard's state is a part of that of its whole tensor."""
        param, shard = store.params[index], store.shards.get(index)
        if shard is not None:
            param = param.new_ones([]).expand(shard.whole_shape)
        if is_elementwise(store.traits):
            # Tells apart zero, either sign, and the NaN that stands for None.
            kind = [param.dim()] + [2 * int(value >= 0.0) + int(value <= 0.0) for value in options.values()]
            key = f"{param.device} {param.dtype} {kind}"
            key += str([options[name] for name in store.traits.thresholds])
        else:  # Shapes may follow from anything, such as a rank among the options.
            key = f"{param.device} {param.dtype} {list(param.size())} {list(options.values())}"
        key += f" {state_bits(options)}"
        if key not in self.known:
            if len(self.known) >= 1024:  # A scheduled option makes new kinds without end.
                self.known.clear()
            self.known[key] = self.source.entries(store, rule, param, options)
        return self.known[key]
