"""Prints a rule's programs as C++, which each target's loops are instantiated with.

The text names no target. A form is the struct `Numbers<f>`, and a struct `Elements<f, p>` for each of its
passes. Those are written against a type `V`, of one element or a register of them, and the functions that the
target's header defines for it. The tables that describe them to the library are in cpp/native/abi.h's types.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from scriptoptim._native import operators, shapes
from scriptoptim._native.errors import NoKernel
from scriptoptim._native.forms import RANKS, Forms
from scriptoptim._native.program import GATHERS, REDUCTIONS, Node, Program, Stream, Type
from scriptoptim._native.stages import Pass, Stages
from scriptoptim.scripted.state.rounding import name_hash

# As in cpp/native/abi.h.
_PARAM, _GRAD, _FIRST_STATE = 0, 1, 3
_DTYPE, _FIRST_RESULT = 3, 4
_LIMITS = {
    "tensors of state": 9,
    "computed numbers": 48,
    "branches": 64,
    "passes": 32,
    "results of reductions": 28,
    "arrays of rows or columns": 12,
    "arrays in one pass": 8,
}
_TYPES = {Type.FLOAT: "double", Type.INT: "long long", Type.BOOL: "bool", Type.ELEMENT: "V"}
# Stands for a form's number until forms that are alike have been merged.
_FORM = "@"

_RULE = """\
namespace scriptoptim::native {{
struct Rule {{
  static constexpr int kStreams = {streams}, kOptions = {options}, kScalars = {scalars};
  static constexpr bool kHasOperands = {arrays};
  static constexpr unsigned hashed_name(int stream) {{ return {hashes}0; }}
}};
{forms_text}}}  // namespace scriptoptim::native
"""

_NUMBERS = """
template <>
struct Numbers<@> {{
  static constexpr int kPasses = {passes};

  static void prepare(const double* options, double step, double* scalars, double* facts,
                      Coefficients& out) {{
    {body}
  }}
}};
"""

_ELEMENTS = """
template <>
struct Elements<@, {index}> {{
  static constexpr int kStreams = Rule::kStreams, kInputs = {inputs}, kOutputs = {outputs};
  static constexpr int kCoefficients = {coefficients};
  static constexpr unsigned kAlwaysRead = {always_read:#b}, kEverRead = {ever_read:#b};
  static constexpr unsigned kAlwaysWritten = {always_written:#b}, kEverWritten = {ever_written:#b};
  static constexpr Axes kAxes = {axes};
  static constexpr Operand kOperands[kMaxOperands] = {operands};

  template <class V>
  static SCRIPTOPTIM_INLINE void update(V* x, const V* c, Word branches) {{
    {body}
  }}
}};
"""


@dataclass(frozen=True)
class Rendered:
    text: str
    # For the CPU's file alone: the passes, forms and ranks, and `Kernel`'s fields from `reach` on.
    tables: str
    fields: str
    # The names behind the positions that the text uses.
    options: list[str]
    scalars: list[str]
    state: list[str]
    # Whether `Elements<0, 0>` is the whole update of every element.
    has_one_pass: bool
    form_count: int
    # Whether it takes a function of elements that is no instruction of a CPU.
    transcendental: bool
    # Why tensors of some numbers of dimensions are left to the portable kernel.
    gaps: dict[int, NoKernel]


def quoted(text: str) -> str:
    """A C++ literal that holds this very text."""
    return (
        '"' + re.sub(rb"[^ !#-[\]-~]|\?", lambda byte: b"\\%03o" % ord(byte[0]), text.encode()).decode() + '"'
    )


def _literal(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and not math.isfinite(value):
        return "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "(-infinity())"
    text = repr(value) + "LL" * isinstance(value, int)
    return f"({text})" if text.startswith("-") else text


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(_literal(item) if isinstance(item, bool) else str(item) for item in items) + "}"


def _hashed(name: str) -> int:
    """As in script, which goes through a string's bytes."""
    return name_hash(name.encode().decode("latin-1"))


def _is(node: Node, value: bool) -> bool:
    return node.op == "constant" and node.value is value


def _within(what: str, count: int) -> None:
    if count > _LIMITS[what]:
        raise NoKernel(f"it has {count} {what}, and a kernel holds {_LIMITS[what]}")


class _Names:
    """The positions of the options, scalars and state, which all of a rule's forms share."""

    def __init__(self, programs: list[Program]) -> None:
        def used(op: str) -> list[str]:
            return [str(node.value) for program in programs for node in program.nodes if node.op == op]

        self.options = list(dict.fromkeys(used("option")))
        self.scalars = list(dict.fromkeys([*used("scalar"), *(key for p in programs for key in p.scalars)]))
        self.state = list(dict.fromkeys(key for program in programs for key in program.state))
        _within("tensors of state", len(self.state))


class _Form:
    def __init__(self, program: Program, rank: int, names: _Names) -> None:
        self.program, self.names, self.stages = program, names, Stages(program)
        self.runs = shapes.runs(rank, (axes for node in program.nodes for axes in (node.axes, node.span)))
        if self.runs[0] < 0:
            raise NoKernel("it tells more than three stretches of a tensor's dimensions apart")
        state = {_FIRST_STATE + names.state.index(key): stream for key, stream in program.state.items()}
        self.streams = {_PARAM: program.param, **dict(sorted(state.items()))}
        self.loads = {program.grad: _GRAD} | {stream.load: index for index, stream in self.streams.items()}
        computed = (node for node in program.nodes if node.op != "constant")
        self.variables = {n: f"{'v' if n.type is Type.ELEMENT else 's'}{i}" for i, n in enumerate(computed)}
        # Places in `facts`. A gather has two: this tensor's number, and then the batch's.
        self.facts: dict[Node, int] = {}
        self.first_total = _FIRST_RESULT
        self.late: set[Node] = set()
        for node in self.stages.numbers:
            if node.op in (*REDUCTIONS, *GATHERS):
                self.first_total += 1 + (node.op in GATHERS)
                self.facts[node] = self.first_total - 1
            if node in self.facts or node.op in ("size", "dtype") or not self.late.isdisjoint(node.inputs()):
                self.late.add(node)
        stages = self.stages
        _within("computed numbers", len(stages.coefficients))
        _within("branches", len(stages.branches))
        _within("passes", len(stages.passes))
        _within("results of reductions", self.first_total - _FIRST_RESULT + len(program.totals))
        _within("arrays of rows or columns", len(stages.arrays))
        for each in stages.passes:
            _within("arrays in one pass", len(each.inputs) + len(each.outputs))

    def bits(self, axes: shapes.Axes) -> int:
        return sum({1 << self.runs[axis] for axis in axes})

    # Expressions.

    def number(self, node: Node) -> str:
        return _literal(node.value) if node.op == "constant" else self.variables[node]

    def element(self, node: Node) -> str:
        if node.type is Type.ELEMENT:
            return self.variables[node]
        if node.op == "constant":
            return f"splat<V>({_literal(node.value)})"
        return f"c[{self.stages.coefficients.index(node)}]"

    def bit(self, node: Node) -> str:
        return f"(branches >> {self.stages.branches.index(node)} & 1)"

    def expression(self, node: Node, value: Callable[[Node], str], test: Callable[[Node], str]) -> str:
        match node.op:
            case "option":
                return f"options[{self.names.options.index(str(node.value))}]"
            case "scalar":
                return f"scalars[{self.names.scalars.index(str(node.value))}]"
            case "step":
                return "step"
            case "size":
                return " * ".join(f"facts[{run}]" for run in sorted({self.runs[axis] for axis in node.span}))
            case "dtype":
                return f"facts[{_DTYPE}]"
            case "load":
                return f"x[{self.loads[node]}]"
            case "select":
                return f"{test(node.args[0])} ? {value(node.args[1])} : {value(node.args[2])}"
            case _ if node in self.facts:
                return f"facts[{self.facts[node]}]"
        of_script = "::" in node.op
        template = (operators.ON_NUMBERS if of_script else operators.ON_ELEMENTS).get(node.op, "")
        if all(arg.type is Type.INT for arg in node.args):
            template = operators.ON_INTS.get(node.op, template)
        if len(set(re.findall(r"{\d}", template))) != len(node.args):
            kind = node.source.kind() if node.source else node.op
            raise NoKernel(f"it uses {kind.replace('aten::_foreach', 'torch._foreach')}{node.place}")
        widens = not of_script and node.type is not Type.ELEMENT
        return template.format(*(f"double({value(arg)})" if widens else value(arg) for arg in node.args))

    def statements(
        self, nodes: list[Node], value: Callable[[Node], str], test: Callable[[Node], str]
    ) -> list[str]:
        """A guarded node is declared outside its `if`, for the select that follows."""
        lines = []
        for guard, run in itertools.groupby((n for n in nodes if n.op != "constant"), lambda n: n.guard):
            parts = [(_TYPES[n.type], self.variables[n], self.expression(n, value, test)) for n in run]
            if not guard:
                lines += [f"const {kind} {name} = {code};" for kind, name, code in parts]
                continue
            lines.append(" ".join(f"{kind} {name}{{}};" for kind, name, _ in parts))
            lines.append(f"if ({self.holds(guard, test)}) {{")
            lines += [*(f"  {name} = {code};" for _, name, code in parts), "}"]
        return lines

    @staticmethod
    def holds(guard: tuple[tuple[Node, bool], ...], test: Callable[[Node], str]) -> str:
        return " && ".join("!" * (not holds) + test(node) for node, holds in guard) or "true"

    def may_hold(self, flag: Node) -> str:
        """A flag as it is known before the tensors are looked at: true if it could come to be."""
        if flag not in self.late:
            return self.number(flag)
        condition, a, b = flag.args
        if condition in self.late:
            return f"({self.may_hold(a)} || {self.may_hold(b)})"
        return f"({self.number(condition)} ? {self.may_hold(a)} : {self.may_hold(b)})"

    # The structs.

    def numbers(self) -> str:
        def mask(kind: str, flags: Iterable[tuple[int, str]]) -> str:
            return " | ".join(f"{kind}({flag}) << {bit}" for bit, flag in flags) or "0"

        def is_needed(each: Pass) -> str:
            guards = dict.fromkeys(self.holds(node.guard, self.number) for node in each.outputs)
            return "true" if each.writes or "true" in guards else " || ".join(f"({g})" for g in guards)

        streams, stages, program = self.streams.items(), self.stages, self.program
        gathers = [node for node in self.facts if node.op in GATHERS]
        lines = [
            *self.statements(stages.numbers, self.number, self.number),
            *(f"out.value[{i}] = {self.number(node)};" for i, node in enumerate(stages.coefficients)),
            f"out.branches = {mask('Word', enumerate(map(self.number, stages.branches)))};",
            f"out.read = 1 << kGrad | {mask('unsigned', ((i, self.may_hold(s.read)) for i, s in streams))};",
            f"out.written = {mask('unsigned', ((i, self.number(s.written)) for i, s in streams))};",
            f"out.passes = {mask('unsigned', enumerate(map(is_needed, stages.passes)))};",
            *(
                f"scalars[{self.names.scalars.index(k)}] = {self.number(v)};"
                for k, v in program.scalars.items()
            ),
            *(f"facts[{self.facts[node] - 1}] = {self.number(node.args[0])};" for node in gathers),
            *(
                f"facts[{i}] = {self.number(node)};"
                for i, node in enumerate(program.totals, self.first_total)
            ),
        ]
        return _NUMBERS.format(passes=len(stages.passes), body="\n    ".join(lines))

    def read_by(self, each: Pass) -> int:
        return sum(1 << self.loads[node] for node in each.nodes if node.op == "load")

    def written_by(self, each: Pass, counts: Callable[[Stream], bool] = lambda _: True) -> int:
        return sum(1 << self.loads[stream.load] for stream in each.writes if counts(stream))

    def elements(self, index: int, each: Pass) -> str:
        first_input = _FIRST_STATE + len(self.names.state)
        results = [node.args[0] if node.op in REDUCTIONS else node for node in each.outputs]
        lines = [
            *(f"const V {self.variables[node]} = x[{i}];" for i, node in enumerate(each.inputs, first_input)),
            *self.statements(each.nodes, self.element, self.bit),
            *(f"x[{i}] = {self.element(n)};" for i, n in enumerate(results, first_input + len(each.inputs))),
            *(f"x[{self.loads[stream.load]}] = {self.element(stream.result)};" for stream in each.writes),
        ]
        always = sum(_is(stream.read, True) << i for i, stream in self.streams.items()) | 1 << _GRAD
        return _ELEMENTS.format(
            index=index,
            inputs=len(each.inputs),
            outputs=len(each.outputs),
            coefficients=len(self.stages.coefficients),
            always_read=always & self.read_by(each),
            ever_read=self.read_by(each),
            always_written=self.written_by(each, lambda stream: _is(stream.written, True)),
            ever_written=self.written_by(each),
            axes=self.bits(each.axes),
            operands=self.operands(each),
            body="\n    ".join(lines),
        )

    def text(self) -> str:
        return self.numbers() + "".join(itertools.starmap(self.elements, enumerate(self.stages.passes)))

    # The tables.

    def operand(self, node: Node, is_output: bool) -> str:
        fold = "Fold::kNone"
        if is_output and node.op in REDUCTIONS:
            fold = "Fold::kSum" if node.op == "reduce_sum" else "Fold::kMax"
        place = self.facts[node] if node in self.facts else self.stages.arrays.index(node)
        return _braced([place, self.bits(node.axes), fold])

    def operands(self, each: Pass) -> str:
        return _braced(
            [self.operand(n, False) for n in each.inputs] + [self.operand(n, True) for n in each.outputs]
        )

    def table(self) -> str:
        def of_pass(index: int, each: Pass) -> str:
            facts = [each.stage, self.bits(each.axes), self.read_by(each), self.written_by(each)]
            maps = f"cpu::map<Elements<@, {index}>, Floats>, cpu::map<Elements<@, {index}>, Doubles>"
            return _braced([*facts, len(each.inputs), len(each.outputs), self.operands(each), maps])

        stages, program = self.stages, self.program
        gathers = [
            _braced(
                [stages.stage_of(node), place - 1, "Fold::kSum" if node.op == "batch_sum" else "Fold::kMax"]
            )
            for node, place in self.facts.items()
            if node.op in GATHERS
        ]
        passes = ",\n    ".join(itertools.starmap(of_pass, enumerate(stages.passes)))
        fields = [
            "Numbers<@>::prepare",
            stages.last + 1,
            *("kPasses@", len(stages.passes), "kGathers@", len(gathers)),
            *(len(stages.arrays), _braced(self.bits(node.axes) for node in stages.arrays)),
            *(self.first_total, len(program.totals)),
            not self.late.isdisjoint(program.scalars.values()),
            not program.needs_floats,
        ]
        return (
            f"constexpr Pass kPasses@[{max(1, len(stages.passes))}] = {{\n    {passes}}};\n"
            f"constexpr Gather kGathers@[{max(1, len(gathers))}] = {_braced(gathers)};\n"
            f"constexpr Form kForm@ = {_braced(fields)};\n"
        )

    def rank(self, form: int) -> str:
        """A shape is a letter for each dimension: `@` plus a bit for each of the parameter's axes in it."""
        shaped = ["nullptr"] * (_FIRST_STATE + len(self.names.state))
        for index, stream in self.streams.items():
            if stream.shape is not None:
                shaped[index] = quoted("".join(chr(64 + sum(1 << axis for axis in d)) for d in stream.shape))
        flat = self.program.needs_contiguous or self.runs[0] < 2
        return _braced([f"&kForm{form}", form, flat, _braced(self.runs), _braced(shaped)])


def render(forms: Forms) -> Rendered:
    """Raises NoKernel if the rule has an operator that the targets lack, or is too large."""
    measure = [forms.measure] if forms.measure else []
    names = _Names([*forms.programs.values(), *measure])
    # Each distinct form's text and table, and its number.
    distinct: dict[tuple[str, str], int] = {}
    failures: dict[int, NoKernel] = {}

    def add(program: Program, rank: int) -> str:
        form = _Form(program, rank, names)
        return form.rank(distinct.setdefault((form.text(), form.table()), len(distinct)))

    ranks = dict.fromkeys(RANKS, "{}")
    for rank, program in forms.programs.items():
        try:
            ranks[rank] = add(program, rank)
        except NoKernel as error:
            failures[rank] = error
    if not distinct:
        raise next(iter(failures.values()))
    first = next(iter(forms.programs))
    listed = [ranks[first]] if forms.universal else list(ranks.values())
    listed += [add(program, first) for program in measure]

    texts, tables = ("".join(key[i].replace(_FORM, str(n)) for key, n in distinct.items()) for i in (0, 1))
    one_pass = forms.reach == "element" and "struct Elements<0, 0>" in texts
    text = _RULE.format(
        streams=_FIRST_STATE + len(names.state),
        options=len(names.options),
        scalars=len(names.scalars),
        arrays=_literal("Fold::" in tables),
        hashes="".join(
            f"stream == {i} ? {_hashed(key)}u : " for i, key in enumerate(names.state, _FIRST_STATE)
        ),
        forms_text=texts,
    )
    tables += "constexpr Rank kRanks[] = {\n    " + ",\n    ".join(listed) + "};\n"
    reach = f"Reach::k{(forms.reach or 'tensor').title()}"
    fields = (
        f"{reach}, kRanks, {0 if forms.universal else len(RANKS)}, {'kRanks + 1' if measure else 'nullptr'}"
    )
    nodes = [node for program in [*forms.programs.values(), *measure] for node in program.nodes]
    calls = any(n.type is Type.ELEMENT and n.op in (*operators.TRANSCENDENTAL, "pow", "atan2") for n in nodes)
    lists = names.options, names.scalars, names.state
    return Rendered(text, tables, fields, *lists, one_pass, len(distinct), calls, forms.gaps | failures)
