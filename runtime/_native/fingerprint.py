"""Names a rule by its mathematics. `cpp/embed/fingerprint.cpp` computes the same name."""

import hashlib
import struct

import torch


def _constant(value: object) -> str:
    if isinstance(value, float):
        return f"f{struct.unpack('q', struct.pack('d', value))[0]}"
    if isinstance(value, int):
        return f"i{int(value)}"
    if isinstance(value, torch.Tensor):
        return f"t{_constant(value.tolist())}"
    if isinstance(value, tuple | list):
        return f"({','.join(map(_constant, value))})"
    return f"s{len(value.encode())}:{value}" if isinstance(value, str) else "other"


def _describe(block: torch.Graph | torch.Block, names: dict[int, str], words: list[str]) -> None:
    def name(values: list[torch.Value]) -> None:
        for value in values:
            names[value.unique()] = f"%{len(names)}"

    def use(values: list[torch.Value]) -> None:
        for value in values:
            # Saving moves and merges constants, so they count only where they are used.
            constant = value.node().kind() == "prim::Constant"
            words.append(_constant(value.toIValue()) if constant else names[value.unique()])

    name(list(block.inputs()))
    for node in block.nodes():
        if node.kind() == "prim::Constant":
            continue
        words.append(node.kind())
        if node.kind() == "prim::GetAttr":
            words.append(node.s("name"))
        use(list(node.inputs()))
        for inner in node.blocks():
            _describe(inner, names, words)
        name(list(node.outputs()))
    words.append("return")
    use(list(block.outputs()))


def fingerprint(graph: torch.Graph) -> str:
    words: list[str] = []
    _describe(graph, {}, words)
    return hashlib.sha1(" ".join(words).encode(), usedforsecurity=False).hexdigest()
