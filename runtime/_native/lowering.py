"""Turns the graph of a rule's `update` into the C++ that `cpp/native/loop.h` wraps.

One walk writes two functions with the same branches. Scalar nodes go to `prepare`, which runs once for a
batch. Tensor lists become registers in `update`, which runs for every few elements.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from scriptoptim._native import operators
from scriptoptim._native.toolchain import BuildError

_PARAM, _GRAD, _FIRST_STATE = 0, 1, 3
_MAX_STREAMS, _MAX_COEFFICIENTS, _MAX_BRANCHES = 12, 48, 64  # As in cpp/native/abi.h.
_SCALAR_TYPES = {"float": "double", "int": "std::int64_t", "bool": "bool"}


class NotElementwise(BuildError):
    """The rule has no native kernel."""


class WritesGradients(ValueError):
    """The rule is wrong on every kernel."""


@dataclass(frozen=True)
class _Scalar:
    code: str


@dataclass(eq=False)
class _Register:
    code: str
    stream: int | None = None
    # After an `if`, a list is one of several, and its register only a copy of that one's.
    copies: list["_Register"] = field(default_factory=list)
    stale: bool = False


@dataclass(frozen=True)
class _Container:
    name: str


def _literal(value: float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if math.isfinite(value):
        return f"({value!r})" if value < 0 else repr(value)
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"


def _place(names: list[str], name: str) -> int:
    if name not in names:
        names.append(name)
    return names.index(name)


class _Lowering:
    def __init__(self, graph: torch.Graph) -> None:
        _, batch, options = graph.inputs()
        self.values: dict[int, Any] = {
            batch.unique(): _Container("batch"),
            options.unique(): _Container("options"),
        }
        self.names: dict[str, list[str]] = {"options": [], "scalars": [], "state": []}
        self.streams = {_PARAM: _Register("param", _PARAM), _GRAD: _Register("grad", _GRAD)}
        self.merged: list[_Register] = []
        # Streams that are used outside every `if` need no test in the loop.
        self.always_read, self.always_written = {_PARAM}, set[int]()
        self.written: set[int] = set()
        self.prepare: list[str] = []
        self.update: list[str] = []
        self.depth = self.variables = self.coefficients = self.branches = 0
        self.block(graph)

    def emit(self, lines: list[str], line: str) -> None:
        lines.append("  " * self.depth + line)

    def variable(self, prefix: str) -> str:
        self.variables += 1
        return f"{prefix}{self.variables}"

    def get(self, value: torch.Value) -> Any:
        found = self.values.get(value.unique(), _Container("rule"))
        if isinstance(found, _Register) and found.stale:
            raise NotElementwise(
                "it reads a list that was chosen by an `if`, after writing one of the choices"
            )
        return found

    def block(self, block: torch.Graph | torch.Block) -> None:
        for node in block.nodes():
            if node.kind() == "prim::If":
                self.branch(node)
                continue
            result = self.node(node, [self.get(value) for value in node.inputs()])
            outputs = list(node.outputs())
            for output, value in zip(
                outputs, result if node.kind() == "prim::TupleUnpack" else [result], strict=False
            ):
                self.values[output.unique()] = value

    def node(self, node: torch.Node, inputs: list[Any]) -> Any:
        kind = node.kind()
        match kind, inputs:
            case "prim::Constant", _:
                value = node.output().toIValue()
                return _Scalar(_literal(value)) if isinstance(value, int | float) else value
            case "prim::Uninitialized", _:
                return None
            case "prim::TupleConstruct", _:
                return inputs
            case "prim::TupleUnpack", [list(items)]:
                return items
            case "prim::GetAttr", [_Container("batch")]:
                name = node.s("name")
                known = {
                    "params": self.streams[_PARAM],
                    "grads": self.streams[_GRAD],
                    "step": _Scalar("step"),
                }
                return known.get(name, _Container(name))
            case "prim::GetAttr", _ if node.output().type().kind() == "ClassType":
                return _Container("rule")
            case "aten::__getitem__", [_Container("state"), str(key)]:
                return self.state(key)
            case "aten::__getitem__", [_Container("options" | "scalars" as table), str(key)]:
                return self.scalar("double", f"{table}[{_place(self.names[table], key)}]")
            case "aten::_set_item", [_Container("scalars"), str(key), _Scalar(code)]:
                return self.emit(self.prepare, f"scalars[{_place(self.names['scalars'], key)}] = {code};")
            case _ if kind.startswith("aten::_foreach_"):
                return self.foreach(kind.removeprefix("aten::_foreach_"), inputs)
            case _ if all(isinstance(value, _Scalar) for value in inputs) and kind in operators.SCALAR:
                template = operators.SCALAR[kind]
                if len(inputs) == 1 + ("{1}" in template):
                    code = template.format(*(value.code for value in inputs))
                    return self.scalar(_SCALAR_TYPES.get(str(node.output().type()), "double"), code)
        raise NotElementwise(f"it uses {kind}")

    def scalar(self, type_name: str, code: str) -> _Scalar:
        name = self.variable("s")
        self.emit(self.prepare, f"const {type_name} {name} = {code};")
        return _Scalar(name)

    def state(self, key: str) -> _Register:
        stream = _FIRST_STATE + _place(self.names["state"], key)
        self.emit(self.prepare, f"out.read |= 1 << {stream};")
        if self.depth == 0:
            self.always_read.add(stream)
        return self.streams.setdefault(stream, _Register(f"state{stream - _FIRST_STATE}", stream))

    def flag(self, condition: str) -> str:
        self.emit(self.prepare, f"if ({condition}) out.branches |= 1ULL << {self.branches};")
        self.branches += 1
        return f"branches >> {self.branches - 1} & 1"

    def operand(self, value: Any) -> str:
        if isinstance(value, _Register):
            return value.code
        if not isinstance(value, _Scalar):
            raise NotElementwise(
                "it passes a foreach operator something other than the batch's lists and numbers"
            )
        if not value.code.startswith("s"):
            return f"V({value.code})"
        self.emit(self.prepare, f"out.value[{self.coefficients}] = {value.code};")
        self.coefficients += 1
        return f"c[{self.coefficients - 1}]"

    def foreach(self, name: str, inputs: list[Any]) -> _Register | None:
        operator = name.removesuffix("_")
        template = operators.VECTOR.get((operator, len(inputs)))
        if template is None:
            raise NotElementwise(f"it uses torch._foreach_{name}")
        near = ""
        if isinstance(inputs[-1], _Scalar):
            template = operators.CLAMP_BY_SCALAR.get(operator, template)
            if operator == "lerp":
                template, near = operators.LERP_BY_SCALAR, self.flag(f"std::abs({inputs[-1].code}) < 0.5")
        code = template.format(
            *(self.operand(v) if f"{{{i}}}" in template else "" for i, v in enumerate(inputs)), near=near
        )
        if operator == name:
            result = _Register(self.variable("v"))
            self.emit(self.update, f"V {result.code} = {code};")
            return result
        self.write(inputs[0], code)
        return None

    def write(self, target: _Register, code: str) -> None:
        if _GRAD in (register.stream for register in (target, *target.copies)):
            raise WritesGradients(
                "it writes batch.grads in place; use the operator without the trailing underscore"
            )
        if target.copies:
            raise NotElementwise("it writes in place to a list that was chosen by an `if`")
        self.emit(self.update, f"{target.code} = {code};")
        for merged in self.merged:
            merged.stale |= target in merged.copies
        if target.stream is not None and target.stream not in self.always_written:
            self.emit(self.prepare, f"out.written |= 1 << {target.stream};")
            self.written.add(target.stream)
            if self.depth == 0:
                self.always_written.add(target.stream)

    def branch(self, node: torch.Node) -> None:
        results = [self.declare(str(output.type())) for output in node.outputs()]
        condition = self.get(node.input()).code
        taken = self.flag(condition)
        openings = [(f"if ({condition}) {{", f"if ({taken}) {{"), ("} else {", "} else {")]
        for block, (in_prepare, in_update) in zip(node.blocks(), openings, strict=True):
            self.emit(self.prepare, in_prepare)
            self.emit(self.update, in_update)
            self.depth += 1
            self.block(block)
            for result, output in zip(results, block.returnNode().inputs(), strict=True):
                value = self.get(output)
                if value is not None:
                    lines = self.prepare if isinstance(result, _Scalar) else self.update
                    self.emit(lines, f"{result.code} = {value.code};")
                if isinstance(value, _Register):
                    result.copies += [value, *value.copies]
            self.depth -= 1
        self.emit(self.prepare, "}")
        self.emit(self.update, "}")
        for output, result in zip(node.outputs(), results, strict=True):
            self.values[output.unique()] = result
            if isinstance(result, _Register):
                self.merged.append(result)

    def declare(self, type_name: str) -> Any:
        if type_name in _SCALAR_TYPES:
            scalar = _Scalar(self.variable("s"))
            self.emit(self.prepare, f"{_SCALAR_TYPES[type_name]} {scalar.code}{{}};")
            return scalar
        if type_name != "List[Tensor]":
            raise NotElementwise(f"it chooses a value of type {type_name} by an `if`")
        register = _Register(self.variable("v"))
        self.emit(self.update, f"V {register.code}(0);")
        return register

    def source(self) -> str:
        stream_count = _FIRST_STATE + len(self.names["state"])
        if (
            stream_count > _MAX_STREAMS
            or self.coefficients > _MAX_COEFFICIENTS
            or self.branches > _MAX_BRANCHES
        ):
            raise NotElementwise("it has more state, coefficients or branches than a kernel holds")
        loads, stores = [], []
        for stream, register in self.streams.items():
            load, store = f"lanes.load({stream})", f"lanes.store({stream}, {register.code});"
            if stream != _GRAD:
                always = stream in self.always_read
                loads.append(
                    f"V {register.code} = "
                    + (load if always else f"read >> {stream} & 1 ? {load} : V(0)")
                    + ";"
                )
            if stream in self.written:
                stores.append(
                    store if stream in self.always_written else f"if (written >> {stream} & 1) {store}"
                )
        return _TEMPLATE.format(
            streams=stream_count,
            coefficients=self.coefficients,
            prepare="\n    ".join(self.prepare),
            update="\n    ".join(loads + self.update + stores),
            **{
                table: "".join(f"{json.dumps(name)}, " for name in names)
                for table, names in self.names.items()
            },
        )


_TEMPLATE = """\
#include "native/loop.h"

namespace scriptoptim::native {{
namespace {{
struct Rule {{
  static constexpr int kStreams = {streams};
  static constexpr int kCoefficients = {coefficients};
  static constexpr const char* kOptions[] = {{{options}nullptr}};
  static constexpr const char* kScalars[] = {{{scalars}nullptr}};
  static constexpr const char* kState[] = {{{state}nullptr}};

  static void prepare(const double* options, double step, double* scalars, Coefficients& out) {{
    out.read = 1 << kParam | 1 << kGrad;
    {prepare}
  }}

  template <class T, class V>
  static SCRIPTOPTIM_INLINE void update(
      const Lanes<T>& lanes, const V grad, const V* c, std::uint64_t branches, std::uint32_t read,
      std::uint32_t written) {{
    {update}
  }}
}};
}}  // namespace
}}  // namespace scriptoptim::native

const scriptoptim::native::Kernel* scriptoptim_kernel() {{
  return scriptoptim::native::kernel_of<scriptoptim::native::Rule>();
}}
"""


def lower(graph: torch.Graph) -> str:
    """The kernel's source, from the inlined graph of an engine's `_update`."""
    if graph.findNode("prim::Loop") is not None:  # type: ignore[attr-defined]
        raise NotElementwise("it has a loop")
    return _Lowering(graph).source()
