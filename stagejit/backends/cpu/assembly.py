"""A small typed builder of LLVM assembly.

It writes text directly, because building `llvmlite.ir` objects takes longer than compiling them.
No instruction carries a fast-math flag, so a value has the same bits in every kernel.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stagejit.backends.cpu.phis import Phi, resolved


class Ty(NamedTuple):
    """A scalar, or a vector when `lanes` exceeds 1. Kinds are NumPy's, and "p" for pointers."""

    kind: str
    bits: int
    lanes: int = 1

    @staticmethod
    def of(dtype: np.dtype, lanes: int = 1) -> Ty:
        return Ty(dtype.kind, 1 if dtype.kind == "b" else 8 * dtype.itemsize, lanes)

    def times(self, lanes: int) -> Ty:
        return Ty(self.kind, self.bits, lanes)

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    @property
    def suffix(self) -> str:
        """The suffix that stands for this type in the name of an overloaded intrinsic."""
        scalar = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __str__(self) -> str:
        if self.kind == "f":
            scalar = "float" if self.bits == 32 else "double"
        else:
            scalar = "ptr" if self.kind == "p" else f"i{self.bits}"
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"


BOOL, I32, I64, PTR = Ty("b", 1), Ty("i", 32), Ty("i", 64), Ty("p", 64)
F32, F64 = Ty("f", 32), Ty("f", 64)
LINE_BYTES = 64  # of a cache line


class Reg:
    """An SSA value. Operators emit instructions, and a Python number takes the other side's type."""

    __slots__ = ("fn", "text", "ty")

    def __init__(self, fn: Function, ty: Ty, text: str) -> None:
        self.fn, self.ty, self.text = fn, ty, text

    def __str__(self) -> str:
        return f"{self.ty} {self.text}"

    def like(self, other: Operand) -> Reg:
        if not isinstance(other, Reg):
            return self.fn.const(self.ty, other)
        if other.ty != self.ty:
            raise TypeError(f"operands differ in type: {self} and {other}")
        return other

    def _binary(self, other: Operand, signed: str, unsigned: str = "", floating: str = "") -> Reg:
        name = {"f": floating, "i": signed}.get(self.ty.kind, unsigned or signed)
        return self.fn.emit(self.ty, f"{name} {self}, {self.like(other).text}")

    def _compare(self, other: Operand, signed: str, unsigned: str, floating: str) -> Reg:
        name = {"f": f"fcmp {floating}", "i": f"icmp {signed}"}.get(self.ty.kind, f"icmp {unsigned}")
        return self.fn.emit(BOOL.times(self.ty.lanes), f"{name} {self}, {self.like(other).text}")

    def __add__(self, other: Operand) -> Reg:
        return self._binary(other, "add", floating="fadd")

    def __sub__(self, other: Operand) -> Reg:
        return self._binary(other, "sub", floating="fsub")

    def __rsub__(self, other: float) -> Reg:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Reg:
        return self._binary(other, "mul", floating="fmul")

    def __truediv__(self, other: Operand) -> Reg:
        """Integers round towards zero, as in C."""
        return self._binary(other, "sdiv", "udiv", "fdiv")

    def __rtruediv__(self, other: float) -> Reg:
        return self.like(other) / self

    def __mod__(self, other: Operand) -> Reg:
        """Takes the sign of the dividend, as in C."""
        return self._binary(other, "srem", "urem", "frem")

    def __and__(self, other: Operand) -> Reg:
        return self._binary(other, "and")

    def __or__(self, other: Operand) -> Reg:
        return self._binary(other, "or")

    def __xor__(self, other: Operand) -> Reg:
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> Reg:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Reg:
        return self._binary(other, "ashr", "lshr")

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Reg:
        return self.fn.emit(self.ty, f"fneg {self}") if self.ty.kind == "f" else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lt__(self, other: Operand) -> Reg:
        return self._compare(other, "slt", "ult", "olt")

    def __le__(self, other: Operand) -> Reg:
        return self._compare(other, "sle", "ule", "ole")

    def __gt__(self, other: Operand) -> Reg:
        return self._compare(other, "sgt", "ugt", "ogt")

    def __ge__(self, other: Operand) -> Reg:
        return self._compare(other, "sge", "uge", "oge")

    def eq(self, other: Operand) -> Reg:
        return self._compare(other, "eq", "eq", "oeq")

    def ne(self, other: Operand) -> Reg:
        return self._compare(other, "ne", "ne", "une")

    def select(self, chosen: Operand, other: Operand) -> Reg:
        typed = chosen if isinstance(chosen, Reg) else other
        assert isinstance(typed, Reg), "one branch must have a type"
        return self.fn.emit(typed.ty, f"select {self}, {typed.like(chosen)}, {typed.like(other)}")

    def min(self, other: Operand) -> Reg:
        """The minimum, or `other` if either is NaN. That definition takes one instruction on x86."""
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Reg:
        """The maximum, or `other` if either is NaN. That definition takes one instruction on x86."""
        return (self > other).select(self, other)

    def intrinsic(self, name: str, *others: Operand) -> Reg:
        """Calls `llvm.<name>`, for intrinsics whose operands and result share one type."""
        return self.fn.call(f"llvm.{name}.{self.ty.suffix}", self.ty, self, *map(self.like, others))

    def fma(self, factor: Operand, addend: Operand) -> Reg:
        """`self * factor + addend`, fused on processors that can."""
        return self.intrinsic("fmuladd", factor, addend)

    def bitcast(self, kind: str) -> Reg:
        """The same bits, read as another kind."""
        ty = Ty(kind, self.ty.bits, self.ty.lanes)
        return self.fn.emit(ty, f"bitcast {self} to {ty}")

    def to(self, scalar: Ty) -> Reg:
        """Converts each lane's value. A float that an integer can't hold gives an arbitrary integer."""
        old, new = self.ty, scalar.times(self.ty.lanes)
        if new.kind == "b" and old.kind != "b":
            return self.ne(0)
        if str(old) == str(new):
            return Reg(self.fn, new, self.text)
        if "p" in (old.kind, new.kind):
            name = "inttoptr" if new.kind == "p" else "ptrtoint"
        elif old.kind == new.kind == "f":
            name = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif old.kind == "f":
            raw = self.fn.emit(new, f"{'fptosi' if new.kind == 'i' else 'fptoui'} {self} to {new}")
            return self.fn.emit(new, f"freeze {raw}")
        else:
            name = "trunc" if new.bits < old.bits else "sext" if old.kind == "i" else "zext"
        return self.fn.emit(new, f"{name} {self} to {new}")

    def lane(self, index: int | Reg) -> Reg:
        if self.ty.lanes == 1:
            return self
        return self.fn.emit(self.ty.times(1), f"extractelement {self}, {self.fn.integer(index)}")

    def with_lane(self, index: int | Reg, value: Reg) -> Reg:
        if self.ty.lanes == 1:
            return value
        return self.fn.emit(self.ty, f"insertelement {self}, {value}, {self.fn.integer(index)}")

    def shuffle(self, other: Reg, lanes: Sequence[int]) -> Reg:
        if len(lanes) == 1:
            return (self, other)[lanes[0] // self.ty.lanes].lane(lanes[0] % self.ty.lanes)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.fn.emit(self.ty.times(len(lanes)), f"shufflevector {self}, {other}, {mask}")

    def splat(self, lanes: int) -> Reg:
        if lanes == 1:
            return self
        empty = Reg(self.fn, self.ty.times(lanes), "poison")
        first = empty.with_lane(0, self)
        return self.fn.emit(empty.ty, f"shufflevector {first}, {empty}, <{lanes} x i32> zeroinitializer")

    def any(self) -> Reg:
        return self if self.ty.lanes == 1 else self.fn.call(f"llvm.vector.reduce.or.{self.ty.suffix}", BOOL, self)

    def opaque(self) -> Reg:
        """The same integer or pointer behind an optimisation barrier.

        The barrier stops LLVM's slow search for other ways to form addresses from it.
        """
        return self.fn.emit(self.ty, f'call {self.ty} asm "", "=r,0"({self}) nounwind memory(none)')

    def offset(self, count: int | Reg, itemsize: int = 1) -> Reg:
        """This pointer, moved by `count` items."""
        if isinstance(count, int) and count == 0:
            return self
        return self.fn.emit(PTR, f"getelementptr [{itemsize} x i8], {self}, {self.fn.integer(count)}")

    def load(self, ty: Ty) -> Reg:
        """Assumes no alignment. A boolean takes one byte in memory."""
        if ty.kind == "b":
            return self.load(Ty("u", 8, ty.lanes)).ne(0)
        return self.fn.emit(ty, f"load {ty}, {self}, align 1")

    def store(self, value: Reg) -> None:
        stored = value.to(Ty("u", 8)) if value.ty.kind == "b" else value
        self.fn.statement(f"store {stored}, {self}, align 1")

    def prefetch(self, level: int = 2) -> None:
        """Asks for this address's line in the cache of that level. The address needn't be valid."""
        reads, locality, is_data = (self.fn.const(I32, x) for x in (0, 4 - level, 1))
        self.fn.call("llvm.prefetch.p0", None, self, reads, locality, is_data)

    def word(self, index: int | Reg, ty: Ty = I64) -> Reg:
        """Item `index` of the table of 64-bit words at this pointer."""
        return self.offset(index, 8).load(ty)


Operand = Reg | float


class Variable:
    """A mutable value in a register. One that is created inside a `when` block is valid only in that block."""

    def __init__(self, initial: Reg) -> None:
        self._fn, self.ty = initial.fn, initial.ty
        self.set(initial)

    def get(self) -> Reg:
        return Reg(self._fn, self.ty, self._fn.variables[self])

    def set(self, value: Reg) -> None:
        self._fn.variables[self] = value.text


class Function:
    """One function that returns an i64. `str()` gives the source."""

    def __init__(self, *parameters: Ty) -> None:
        self.parameters = [Reg(self, ty, f"%p{index}") for index, ty in enumerate(parameters)]
        self._allocations: list[str] = []
        self._lines: list[str | Phi] = []
        self._block, self._body = "entry", ""
        self.variables: dict[Variable, str] = {}  # the value that each has at this point
        self.declarations: dict[str, str] = {}
        self._names = 0

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def statement(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def emit(self, ty: Ty, text: str) -> Reg:
        name = self._name("%v")
        self._lines.append(f"  {name} = {text}")
        return Reg(self, ty, name)

    def allocate(self, what: str) -> Reg:
        name = self._name("%s")
        self._allocations.append(f"  {name} = alloca {what}")
        return Reg(self, PTR, name)

    def const(self, ty: Ty, number: float) -> Reg:
        if ty.kind == "f":
            rounded = float(np.float32(number)) if ty.bits == 32 else float(number)
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = str(int(number) % (1 << ty.bits))
        return Reg(self, ty, text if ty.lanes == 1 else f"splat ({ty.times(1)} {text})")

    def integer(self, value: int | Reg) -> Reg:
        return value if isinstance(value, Reg) else self.const(I64, value)

    def iota(self, ty: Ty) -> Reg:
        """The integers 0, 1, 2 and so on, one in each lane."""
        items = ", ".join(f"{ty.times(1)} {lane}" for lane in range(ty.lanes))
        return Reg(self, ty, f"<{items}>" if ty.lanes > 1 else "0")

    def vector(self, lanes: Sequence[Reg]) -> Reg:
        result = Reg(self, lanes[0].ty.times(len(lanes)), "poison")
        for index, lane in enumerate(lanes):
            result = result.with_lane(index, lane)
        return result

    def call(self, callee: str | Reg, result: Ty | None, *arguments: Reg) -> Reg:
        """Calls a function pointer, an intrinsic or a symbol of the process."""
        returned = str(result or "void")
        if isinstance(callee, str):
            types = ", ".join(str(argument.ty) for argument in arguments)
            self.declarations[callee] = f"declare {returned} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        text = f"call {returned} {target}({', '.join(map(str, arguments))})"
        if result is not None:
            return self.emit(result, text)
        self.statement(text)
        return self.integer(0)

    def _branch(self, destinations: str, following: str) -> str:
        """Ends the current block with a branch, and starts the block `following`.

        Gives the name of the one that ended.
        """
        self._lines += [f"  br {destinations}", f"{following}:"]
        ended, self._block = self._block, following
        return ended

    def _merge(self, variable: Variable, incoming: dict[str, str]) -> Phi:
        phi = Phi(self._name("%phi"), str(variable.ty), incoming)
        self._lines.append(phi)
        self.variables[variable] = phi.name
        return phi

    @contextmanager
    def when(self, condition: Reg, rare: bool = False) -> Iterator[None]:
        body, after = self._name("then"), self._name("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        skipped_from = self._branch(f"{condition}, label %{body}, label %{after}{weights}", body)
        before = dict(self.variables)
        yield
        taken_from = self._branch(f"label %{after}", after)
        inside, self.variables = self.variables, before
        for variable, value in before.items():
            if inside[variable] != value:
                self._merge(variable, {taken_from: inside[variable], skipped_from: value})

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Runs the body once, and again for as long as the yielded flag is true at its end."""
        again = Variable(self.const(BOOL, 1))
        body, after = self._name("loop"), self._name("after")
        entered_from = self._branch(f"label %{body}", body)
        phis = {variable: self._merge(variable, {entered_from: value}) for variable, value in self.variables.items()}
        yield again
        repeated_from = self._branch(f"{again.get()}, label %{body}, label %{after}", after)
        for variable, phi in phis.items():
            phi.incoming[repeated_from] = self.variables[variable]
        del self.variables[again]

    @contextmanager
    def loop(self, start: int | Reg, stop: int | Reg, step: int | Reg = 1) -> Iterator[Reg]:
        """Counts like `range`, but tests at the end: the body always runs at least once."""
        counter = Variable(self.integer(start))
        with self.repeat() as again:
            index = counter.get()
            yield index
            following = index + step
            counter.set(following)
            again.set(following < stop)
        del self.variables[counter]

    def finish(self, result: int | Reg = 0) -> Function:
        self.statement(f"ret {self.integer(result)}")
        self._body = resolved(self._lines)
        return self

    def definition(self, name: str) -> str:
        header = f"define i64 @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([header, "entry:", *self._allocations, self._body, "}"])

    def __str__(self) -> str:
        return module_source({"kernel": self})


def module_source(functions: Mapping[str, Function]) -> str:
    declarations = {line: None for function in functions.values() for line in function.declarations.values()}
    # Without the width, LLVM splits 512-bit vectors on processors that prefer 256.
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
    # The linker reserves all of an object's memory at once, but leaves out the table through which x86 code calls the C
    # library. One writable byte makes it reserve a further page, which has room for that table.
    writable = "@writable = global i8 1"
    definitions = [function.definition(name) for name, function in functions.items()]
    return "\n".join([*definitions, *declarations, attributes, writable])
