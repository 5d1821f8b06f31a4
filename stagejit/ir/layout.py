"""Where an array's elements lie in a flat buffer, and how movements change that."""

from __future__ import annotations

from typing import NamedTuple

from stagejit.ir.sizes import exact_quotient
from stagejit.ir.types import Shape


class Span(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: int
    length: int
    step: int = 1

    def as_slice(self) -> slice:
        stop = self.start + self.length * self.step
        return slice(self.start, stop if stop >= 0 else None, self.step)

    def __repr__(self) -> str:
        stop = self.start + self.length * self.step
        return f"{self.start}:{'' if isinstance(stop, int) and stop < 0 else stop}" + (
            f":{self.step}" if self.step != 1 else ""
        )


Window = tuple[Span, ...]


def whole(shape: Shape) -> Window:
    return tuple(Span(0, size) for size in shape)


def along(shape: Shape, axis: int, span: Span) -> Window:
    """The window that takes `span` of one axis and all of the others."""
    return (*whole(shape[:axis]), span, *whole(shape[axis + 1 :]))


def window_shape(window: Window) -> Shape:
    return tuple([span.length for span in window])


class Layout(NamedTuple):
    """The shape, strides and offset of an array in a flat buffer. Strides and offset count elements, not bytes."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> Layout:
        strides, stride = [], 1
        for size in reversed(shape):
            strides.append(stride)
            stride *= size
        return Layout(shape, tuple(reversed(strides)), offset)

    def transposed(self, axes: tuple[int, ...]) -> Layout:
        return Layout(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return Layout(shape, (0,) * (len(shape) - len(own)) + own, self.offset)

    def sliced(self, window: Window) -> Layout:
        offset = self.offset + sum(span.start * stride for span, stride in zip(window, self.strides))
        strides = tuple(span.step * stride for span, stride in zip(window, self.strides))
        return Layout(window_shape(window), strides, offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """The layout of the same elements in another shape, or None if the reshape needs a copy."""
        if 0 in shape:
            return Layout.dense(shape)
        remaining = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides: list[int] = []
        run, stride = 1, 1  # what is left of the evenly spaced run of elements being divided up
        for size in reversed(shape):
            while (left := exact_quotient(run, size)) is None:
                if not remaining:
                    return None
                outer_size, outer_stride = remaining.pop()
                if run == 1:
                    stride = outer_stride
                elif outer_stride != run * stride:
                    return None
                run *= outer_size
            strides.append(stride)
            run, stride = left, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)
