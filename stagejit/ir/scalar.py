"""Scalar instructions: what a fused loop does to one element, and all that a back end must render.

| Instructions | Meaning |
|---|---|
| `add sub mul div neg abs sqrt floor ceil trunc rint copysign` | IEEE 754; integers wrap, and `div` truncates |
| `rem` | C's remainder. Integer `div` and `rem` must not be given a divisor of 0 or -1 |
| `maximum minimum` | NaN wins |
| `lt le eq ne and or xor not select cast` | as in NumPy |
| `shift_left shift_right` | as in NumPy, but the count must be at least 0 and below the width |
| `bitcast` | a float's bits as the unsigned integer of its width, or the reverse |
| `exp log tanh sin pow erfc` and their kin | within 4 ulp |
| `require` | passes its first operand on, and fails the call where the second is false |
| `literal`, `parameter`, `load` | a number; a number given at launch; an operand's element |
"""

from typing import NamedTuple

import numpy as np

from stagejit.ir.types import BOOL

_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


class Instruction(NamedTuple):
    """`args` are positions of earlier instructions; `immediate` is a literal, or an index for a load."""

    op: str
    dtype: np.dtype
    args: tuple[int, ...] = ()
    immediate: float = 0


class Scalar(NamedTuple):
    position: int
    dtype: np.dtype


class BodyBuilder:
    """Builds a scalar body. An instruction that repeats an earlier one is merged with it."""

    def __init__(self) -> None:
        self.positions: dict[Instruction, int] = {}

    def add(self, instruction: Instruction) -> Scalar:
        return Scalar(self.positions.setdefault(instruction, len(self.positions)), instruction.dtype)

    def __call__(self, op: str, *operands: Scalar | float, dtype: np.dtype | None = None) -> Scalar:
        """Adds an instruction. A Python number takes the dtype of the last operand that has one."""
        common = next(x.dtype for x in reversed(operands) if isinstance(x, Scalar))
        scalars = [x if isinstance(x, Scalar) else self.literal(x, common) for x in operands]
        if dtype is None:
            dtype = BOOL if op in _COMPARISONS else common
        return self.add(Instruction(op, dtype, tuple(x.position for x in scalars)))

    def literal(self, number: float, dtype: np.dtype) -> Scalar:
        return self.add(Instruction("literal", dtype, immediate=number))
