"""Compiles CUDA to PTX with NVRTC, translates that to C, and compiles it to a library for cpp/executor.h.

The stand-in's driver runs it as `ptx.py NVRTC SOURCE LIBRARY`. It knows the instructions that the package's
kernels come to, and stops at any other. A register holds bits, in an unsigned integer of its size.
"""

import ctypes
import itertools
import re
import subprocess
import sys
from pathlib import Path

# As `Space` in cpp/thread.h. An access that names none is generic.
SPACES = ("global", "shared", "local", "param")
ROUNDINGS = {"rm": "FE_DOWNWARD", "rp": "FE_UPWARD", "rz": "FE_TOWARDZERO"}
TO_INTEGER = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}

# `{0}` is the first source, `{n}` the type's bits, and `{f}` the suffix of C's functions for floats.
ON_ANY = {"add": "{0} + {1}", "sub": "{0} - {1}", "neg": "-{0}"}
ON_FLOATS = ON_ANY | {
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "abs": "fabs{f}({0})",
    "min": "fmin{f}({0}, {1})",
    "max": "fmax{f}({0}, {1})",
    "copysign": "copysign{f}({1}, {0})",
    "sqrt": "sqrt{f}({0})",
    "rcp": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    **{name: name + "({0})" for name in ("sin", "cos", "tanh")},
}
ON_INTEGERS = ON_ANY | {
    "div": "{1} ? {0} / {1} : -1",
    "rem": "{1} ? {0} % {1} : -1",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "{n} == 1 ? !{0} : ~{0}",
    "shl": "(u32){1} >= {n} ? 0 : (u64){0} << (u32){1}",
    "shr": "(u32){1} >= {n} ? {0} >> ({n} - 1) >> 1 : {0} >> (u32){1}",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {n}) : {n}",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "bfe": "{0} >> (u32){1} & low_bits({2})",
    "bfi": "{1} & ~(low_bits({3}) << (u32){2}) | ({0} & low_bits({3})) << (u32){2}",
}
# Rough numbers of machine instructions, for those that take more than one.
COSTS = {"div.s64": 90, "rem.s64": 90, "div.u64": 75, "rem.u64": 75, "div.s32": 24, "rem.s32": 24}
COSTS |= {"div.u32": 17, "rem.u32": 17, "mul.lo.s64": 4, "mad.lo.s64": 4}
COSTS |= {"div.rn.f32": 10, "sqrt.rn.f32": 10, "rcp.rn.f32": 9, "div.rn.f64": 20, "sqrt.rn.f64": 20}


def compile_to_ptx(nvrtc_path, source):
    for builtins in Path(nvrtc_path).parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc, program = ctypes.CDLL(nvrtc_path), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"rule.cu", 0, None, None)
    flags = [b"-std=c++17", b"-default-device", b"--fmad=false", b"-w", b"--gpu-architecture=compute_90"]
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    result, size = "nvrtcGetProgramLog" if failed else "nvrtcGetPTX", ctypes.c_size_t()
    nvrtc[result + "Size"](program, ctypes.byref(size))
    nvrtc[result](program, text := ctypes.create_string_buffer(size.value))
    if failed:
        sys.exit(text.value.decode())
    return re.sub(r"//.*", "", text.value.decode())


def split(operands):
    return [operand.strip() for operand in re.findall(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+", operands)]


def bits(kind):
    return 1 if kind == "pred" else int(kind[1:])


def c_type(kind):
    return kind.replace("b", "u")


class Instruction:
    def __init__(self, text):
        self.text, self.guard = text, None
        if text.startswith("@"):
            self.guard, text = text[1:].split(" ", 1)
        self.name, _, operands = text.partition(" ")
        self.op, *self.flags = self.name.split(".")
        self.kind = self.flags[-1] if self.flags else ""
        self.operands = split(operands)

    @property
    def cost(self):
        reads_argument = self.name.startswith("ld.param") and "%" not in self.operands[1]
        if reads_argument or self.op in ("cvta", "mov") or self.name in ("cvt.u32.u64", "cvt.u64.u32"):
            return 0
        return COSTS.get(self.name, 1 + (self.kind in ("s64", "u64", "b64") and self.op not in ("ld", "st")))


class Function:
    """A kernel, or a function that kernels call.

    A kernel's thread returns at each barrier and is resumed after it, so its registers are then kept in a
    struct.
    """

    def __init__(self, header, body, symbols, shared_arrays):
        self.name, self.is_kernel = header["name"], header["kind"] == "entry"
        self.parameters = re.findall(
            r"\.param\s+(?:\.align \d+\s+)?\.\w+\s+(\w+)(?:\[(\d+)\])?", header["parameters"]
        )
        self.symbols = symbols | {
            "%tid.x": "t->thread",
            "%ctaid.x": "t->block",
            "func_retval0": "(u64)result",
        }
        self.symbols |= {
            name: "(u64)t->argument" if self.is_kernel else f"(u64){name}" for name, _ in self.parameters
        }
        self.shared = self.local = self.barriers = 0
        for name, size in shared_arrays.items():
            if name in body:
                self.symbols[name] = str(self.shared)
                self.shared += size
        self.suspends = "bar.sync" in body
        self.declared, self.registers, self.arrays = {}, {}, {}
        # A basic block's cost is counted once for each time that a thread runs it.
        self.costs, self.lines = [], []
        self.begin_block()
        body = re.sub(
            r"^\s*\{(?=\s)|^\s*\}\s*$|(?<=;)\s*\}", "", re.sub(r"(\$L__\w+):", r"\1:;", body), flags=re.M
        )
        for statement in body.split(";"):
            self.add(" ".join(statement.split()).lstrip("{} "))

    def begin_block(self):
        self.lines.append(f"t->block_runs[{len(self.costs)}]++;" if self.is_kernel else ";")
        self.costs.append(0)

    def add(self, statement):
        if not statement or statement.startswith((".pragma", ".shared")):
            return
        if statement.endswith(":"):
            self.lines.append(statement[1:])
            self.begin_block()
        elif found := re.match(r"\.reg ?\.(\w+) (.*)", statement):
            for name in split(found[2]):
                self.declared[re.sub(r"<\d+>", "", name)] = f"u{max(8, bits(found[1]))}"
        elif found := re.match(r"\.local \.align \d+ \.b8 (\w+)\[(\d+)\]", statement):
            self.local = int(found[2])
            self.symbols[found[1]] = "(u64)t->local" if self.is_kernel else self.array(found[1], self.local)
        elif found := re.match(r"\.param (?:\.align \d+ )?\.\w+ (\w+)", statement):
            self.symbols[found[1]] = self.array(found[1], 32)
        else:
            instruction = Instruction(statement)
            code = getattr(self, f"op_{instruction.op}", self.arithmetic)(instruction)
            self.lines.append(
                f"if ({self.read(instruction.guard, 'pred')}) {{ {code} }}" if instruction.guard else code
            )
            self.costs[-1] += instruction.cost
            if instruction.op == "bra":
                self.begin_block()

    def array(self, name, size):
        self.arrays[name] = size
        return f"(u64){name}"

    # Operands.

    def raw(self, operand):
        if operand in self.symbols:
            return self.symbols[operand]
        if kind := self.declared.get(operand) or self.declared.get(operand.rstrip("0123456789")):
            name = "r" + re.sub(r"\W", "_", operand)
            self.registers[name] = kind
            return f"r->{name}" if self.suspends else name
        return f"0x{operand[2:]}ULL" if re.match(r"0[fd]", operand) else f"({int(operand.rstrip('U'), 0)}ULL)"

    def read(self, operand, kind):
        if kind == "pred":
            return f"(!{self.raw(operand[1:])})" if operand.startswith("!") else f"(!!{self.raw(operand)})"
        return (
            f"as_{kind}({self.raw(operand)})" if kind[0] == "f" else f"(({c_type(kind)}){self.raw(operand)})"
        )

    def write(self, operand, kind, value):
        cast = "!!" if kind == "pred" else f"bits_of_{kind}" if kind[0] == "f" else f"({c_type(kind)})"
        return f"{self.raw(operand)} = {cast}({value});"

    def sources(self, i):
        return [self.read(operand, i.kind) for operand in i.operands[1:]]

    # Instructions. Each returns C's statements.

    def op_bra(self, i):
        return f"goto {i.operands[0][1:]};"

    def op_ret(self, i):
        return "return FINISHED;"

    def op_bar(self, i):
        self.barriers += 1
        return f"return {self.barriers}; resume{self.barriers}:;"

    def op_call(self, i):
        result, function, arguments = i.operands
        return f"{function}(t, {result.strip('() ')}, {arguments.strip('() ')});"

    def access(self, i, address, registers, writes):
        base, _, offset = address.strip("[]").partition("+")
        pointer, size = f"(u64){self.raw(base)} + ({offset or 0})", bits(i.kind) // 8 * len(registers)
        space = next((space for space in SPACES if space in i.flags), "generic")
        if self.is_kernel and not (space == "param" and base in self.symbols):
            pointer = f"standin_access({pointer}, {size}, {int(writes)}, {space.upper()})"
        moves = (
            f"p[{k}] = {self.raw(r)};" if writes else f"{self.raw(r)} = p[{k}];"
            for k, r in enumerate(registers)
            if r != "_"
        )
        kind = f"{'s' if i.kind[0] == 's' else 'u'}{bits(i.kind)}"
        return f"{{ {kind}* p = (void*)({pointer}); {' '.join(moves)} }}"

    def op_ld(self, i):
        return self.access(i, i.operands[1], split(i.operands[0].strip("{}")), False)

    def op_st(self, i):
        return self.access(i, i.operands[0], split(i.operands[1].strip("{}")), True)

    def op_cvta(self, i):
        shift = f" {'-' if 'to' in i.flags else '+'} (u64)t->shared" if "shared" in i.flags else ""
        return f"{self.raw(i.operands[0])} = {self.raw(i.operands[1])}{shift};"

    def op_mov(self, i):
        target, source = i.operands
        if not (target.startswith("{") or source.startswith("{")):
            return f"{self.raw(target)} = {'!!' * (i.kind == 'pred')}{self.raw(source)};"
        pieces = split((target if target.startswith("{") else source).strip("{}"))
        size = bits(i.kind) // len(pieces)
        placed = [(self.raw(piece), k * size) for k, piece in enumerate(pieces) if piece != "_"]
        if target.startswith("{"):
            return " ".join(f"{piece} = (u{size})({self.raw(source)} >> {shift});" for piece, shift in placed)
        joined = " | ".join(f"(u64)(u{size}){piece} << {shift}" for piece, shift in placed)
        return f"{self.raw(target)} = {joined};"

    def op_selp(self, i):
        target, if_true, if_false, condition = map(self.raw, i.operands)
        return f"{target} = {condition} ? {if_true} : {if_false};"

    def op_setp(self, i):
        (a, b), test = self.sources(i), i.flags[0]
        if i.kind[0] != "f":
            return self.write(i.operands[0], "pred", f"{a} {COMPARISONS[test]} {b}")
        unordered = f"isunordered({a}, {b})"
        tests = {"nan": unordered, "num": f"!{unordered}"}
        for name, sign in COMPARISONS.items():
            tests |= {name: f"!{unordered} && {a} {sign} {b}", name + "u": f"{unordered} || {a} {sign} {b}"}
        return self.write(i.operands[0], "pred", tests[test])

    def op_cvt(self, i):
        kind, (value, *more) = i.flags[-2], self.sources(i)
        if kind == "bf16x2":
            return f"{self.raw(i.operands[0])} = to_bfloat16({value}) << 16 | to_bfloat16({more[0]});"
        for flag in TO_INTEGER.keys() & set(i.flags):
            value = f"{TO_INTEGER[flag]}({value})"
        if "sat" in i.flags:
            value = f"fmin(fmax({value}, 0), 1)"
        if i.kind[0] == "f" and kind[0] != "f":
            value = f"saturated({value}, {bits(kind)}, {int(kind[0] == 's')})"
        return self.rounded(i, self.write(i.operands[0], kind, value))

    def op_shf(self, i):
        low, high, count = self.sources(i)
        both, count = (
            f"((u64){high} << 32 | {low})",
            f"({count} & 31)" if "wrap" in i.flags else f"({count} > 32 ? 32 : {count})",
        )
        return self.write(
            i.operands[0], i.kind, f"{both} << {count} >> 32" if "l" in i.flags else f"{both} >> {count}"
        )

    def rounded(self, i, code):
        mode = next((ROUNDINGS[flag] for flag in i.flags if flag in ROUNDINGS), None)
        return f"fesetround({mode}); {code} fesetround(FE_TONEAREST);" if mode else code

    def arithmetic(self, i):
        target, n = i.operands[0], bits(i.kind)
        if i.kind[0] != "f" and (i.op in ("mul", "mad", "addc", "subc", "madc") or "cc" in i.flags):
            return self.long_arithmetic(i)
        template = (ON_FLOATS if i.kind[0] == "f" else ON_INTEGERS).get(i.op)
        if template is None or "NaN" in i.flags or (i.op == "bfe" and i.kind[0] == "s"):
            sys.exit(f"the stand-in GPU does not know the instruction {i.text}")
        return self.rounded(
            i, self.write(target, i.kind, template.format(*self.sources(i), n=n, f="f" * (n == 32)))
        )

    def long_arithmetic(self, i):
        """Products of integers, and sums that take or leave a carry."""
        n, (a, b, *_) = bits(i.kind), self.sources(i)
        kind = f"{i.kind[0]}{2 * n}" if "wide" in i.flags else i.kind
        if i.op.startswith("m"):
            a = f"(({i.kind[0]}128){a} * {b} >> {n * ('hi' in i.flags)})"
            b = self.read(i.operands[3], kind) if i.op != "mul" else "0"
        sign, unsigned = "-" if i.op.startswith("sub") else "+", f"(u128)(u{bits(kind)})"
        total = f"({unsigned}{a} {sign} {unsigned}{b} {sign} {'carry' if i.op.endswith('c') else 0})"
        keeps = f"carry = total >> {n} & 1;" * ("cc" in i.flags)
        return f"{{ u128 total = {total}; {keeps} {self.write(i.operands[0], kind, 'total')} }}"

    # The whole.

    def signature(self):
        parameters = "".join(f", void* {name}" for name, _ in self.parameters)
        return f"static int {self.name}(Thread* t, void* result{parameters})"

    def c(self):
        registers = "".join(f"{kind} {name};" for name, kind in self.registers.items())
        variables = "u8 carry;" + "".join(
            f"_Alignas(16) u8 {name}[{size}];" for name, size in self.arrays.items()
        )
        body = "\n".join([*self.lines, "return FINISHED;"])
        if not self.is_kernel:
            return f"{self.signature()} {{ {registers} {variables}\n{body} }}"
        kept, own = (registers, "") if self.suspends else ("", registers)
        resume = "".join(f"case {k}: goto resume{k};" for k in range(1, self.barriers + 1))
        sizes = f"sizeof(struct {self.name}), {self.parameters[0][1]}, {self.shared}, {self.local}"
        costs = f"{len(self.costs)}, (const int[]){{{', '.join(map(str, self.costs))}}}"
        return (
            f"struct {self.name} {{ char none; {kept} }};\n"
            f"static int run_{self.name}(Thread* t, void* kept) {{ struct {self.name}* r = kept;\n"
            f"{own} {variables} switch (t->barrier) {{ {resume} }}\n{body} }}\n"
            f'const Kernel {self.name} = {{"{self.name}", run_{self.name}, {sizes}, {costs}}};'
        )


def functions_in(ptx):
    """Yields the match of each one's header, and its body."""
    header = r"\.(?P<kind>entry|func)\s+(?:\([^)]*\)\s*)?(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)[^{;]*\{"
    for found in re.finditer(header, ptx):
        braces = list(re.finditer(r"[{}]", ptx[found.end() :]))
        depths = itertools.accumulate(1 if brace[0] == "{" else -1 for brace in braces)
        end = next(brace.start() for brace, depth in zip(braces, depths, strict=True) if depth < 0)
        yield found, ptx[found.end() : found.end() + end]


def to_c(ptx):
    constants = re.findall(r"\.(?:global|const) \.align \d+ \.b8 ([\w$]+)\[(\d+)\] = (\{[^}]*\});", ptx)
    shared = re.findall(r"\.shared \.align \d+ \.\w(\d+) (\w+)(?:\[(\d+)\])?", ptx)
    symbols = {name: f"((u64){name} | CONSTANT_BIT)" for name, _, _ in constants}
    sizes = {name: int(width) // 8 * int(count or 1) for width, name, count in shared}
    plain = {name: f"(u64){name}" for name in symbols}  # Only a kernel's accesses are checked.
    functions = [
        Function(h, body, symbols if h["kind"] == "entry" else plain, sizes) for h, body in functions_in(ptx)
    ]
    return "\n".join(
        [
            '#include "thread.h"',
            *(f"static _Alignas(16) u8 {name}[{size}] = {values};" for name, size, values in constants),
            *(function.signature() + ";" for function in functions if not function.is_kernel),
            *(function.c() for function in functions),
        ]
    )


if __name__ == "__main__":
    nvrtc_path, source, library = sys.argv[1:]
    flags = ["-O0", "-w", "-fwrapv", "-fexceptions", "-ffp-contract=off", "-shared", "-fPIC", "-pipe"]
    command = ["gcc", *flags, f"-I{Path(__file__).parent / 'cpp'}", "-xc", "-", "-o", library, "-lm"]
    code = to_c(compile_to_ptx(nvrtc_path, Path(source).read_text()))
    sys.exit(subprocess.run(command, input=code, text=True, check=False).returncode)
