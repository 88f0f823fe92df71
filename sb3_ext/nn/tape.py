"""Reverse-mode differentiation of NumPy arrays, with far less overhead for each operation than autograd has.

An array that depends on trained weights is a ``Node``. All other arrays stay plain, and cost nothing extra.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from heapq import heappop, heappush
from typing import TypeAlias

import numpy as np
import torch as th

Pullback: TypeAlias = Callable[[np.ndarray], np.ndarray | None]
"""Maps the gradient at a result to the gradient at an operand. A pullback to weights stores it, and returns ``None``."""
Operand: TypeAlias = "Node | np.ndarray | th.Tensor | float"
Index: TypeAlias = int | slice | np.ndarray | tuple[int | slice | np.ndarray | None, ...] | None

_ONE = np.ones((), np.float32)
_NO_SOURCES = frozenset[Hashable]()
_countdown = itertools.count(0, -1)


class Node:
    """An array on the tape.

    :param links: Each operand that depends on trained weights, with its pullback.
    :param sources: Identify the networks that own those weights.
    """

    __slots__ = ("age", "links", "sources", "value")
    __array_ufunc__ = None  # NumPy then leaves `array * node` to the node, and refuses functions that would lose the gradient.

    def __init__(self, value: np.ndarray, links: Sequence[tuple["Node", Pullback]], sources: frozenset[Hashable]) -> None:
        self.value = value
        self.links = links
        self.sources = sources
        self.age = next(_countdown)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __len__(self) -> int:
        return len(self.value)

    def item(self) -> float:
        return float(self.value.item())

    def __neg__(self) -> "Node":
        return Node(-self.value, [(self, np.negative)], self.sources)

    def __add__(self, other: Operand) -> "Node":
        return _broadcast(self.value + value_of(other), self, _same, other, _same)

    def __sub__(self, other: Operand) -> "Node":
        return _broadcast(self.value - value_of(other), self, _same, other, np.negative)

    def __rsub__(self, other: Operand) -> "Node":
        return _broadcast(value_of(other) - self.value, self, np.negative, other, _same)

    def __mul__(self, other: Operand) -> "Node":
        left = self.value
        if type(other) is float or type(other) is int:  # The usual case, in half the time.
            return self if other == 1 else Node(left * other, [(self, lambda gradient: gradient * other)], self.sources)
        right = value_of(other)
        return _broadcast(left * right, self, lambda gradient: gradient * right, other, lambda gradient: gradient * left)

    def __truediv__(self, other: Operand) -> "Node":
        return self * other**-1.0

    def __rtruediv__(self, other: Operand) -> "Node":
        return self**-1 * other

    def __pow__(self, exponent: float) -> "Node":
        base = self.value
        return Node(base**exponent, [(self, lambda gradient: gradient * exponent * base ** (exponent - 1))], self.sources)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, index: Index) -> "Node":
        def scatter(gradient: np.ndarray) -> np.ndarray:
            whole = np.zeros_like(self.value)
            if np.may_share_memory(selected, self.value):
                whole[index] = gradient
            else:  # An array of indices may name an entry twice.
                np.add.at(whole, index, gradient)  # type: ignore[arg-type]
            return whole

        selected = self.value[index]
        return Node(selected, [(self, scatter)], self.sources)

    def reshape(self, *shape: int) -> "Node":
        return Node(self.value.reshape(*shape), [(self, lambda gradient: gradient.reshape(self.shape))], self.sources)

    def sum(self) -> "Node":
        return self._scaled_sum(1.0)

    def mean(self) -> "Node":
        return self._scaled_sum(1 / self.value.size)

    def _scaled_sum(self, scale: float) -> "Node":
        def spread(gradient: np.ndarray) -> np.ndarray:
            whole = np.empty_like(self.value)
            whole.fill(scale * float(gradient))
            return whole

        return Node(np.add.reduce(self.value, None) * scale, [(self, spread)], self.sources)


def value_of(operand: Operand) -> np.ndarray:
    """The array of a ``Node``. Any other operand is returned as it is."""
    return operand.value if type(operand) is Node else operand  # type: ignore[return-value]


def derived(value: np.ndarray, *links: tuple[Operand, Pullback]) -> Node | np.ndarray:
    """The result of an operation. It is a ``Node`` if any operand is."""
    tracked = []
    sources = _NO_SOURCES
    for operand, pullback in links:
        if type(operand) is Node:
            tracked.append((operand, pullback))
            sources = sources | operand.sources if sources else operand.sources
    return Node(value, tracked, sources) if tracked else value


def _same(gradient: np.ndarray) -> np.ndarray:
    return gradient


def _broadcast(value: np.ndarray, left: Node, to_left: Pullback, right: Operand, to_right: Pullback) -> Node:
    links = [(left, _summed_to(left.value.shape, value.shape, to_left))]
    if type(right) is not Node:
        return Node(value, links, left.sources)
    links.append((right, _summed_to(right.value.shape, value.shape, to_right)))
    return Node(value, links, left.sources | right.sources)


def _summed_to(shape: tuple[int, ...], wider_shape: tuple[int, ...], pullback: Pullback) -> Pullback:
    """``pullback``, followed by a sum over the axes along which its operand was repeated."""
    if shape == wider_shape:
        return pullback
    padded = (1,) * (len(wider_shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != wider_shape[axis])
    return lambda gradient: np.add.reduce(pullback(gradient), axes).reshape(shape)  # type: ignore[arg-type]


def back_propagate(loss: Node, source: Hashable) -> None:
    """Carry the gradient of ``loss`` to the weights of ``source``. Paths that lead only to other weights are skipped."""
    gradients = {loss: _ONE if loss.value.ndim == 0 else _ONE.reshape(loss.value.shape)}
    # Newest first is a reverse topological order, so a node's gradient is complete when it is popped.
    waiting = [(loss.age, loss)]
    while waiting:
        node = heappop(waiting)[1]
        gradient = gradients.pop(node)
        for operand, pullback in node.links:
            d_operand = pullback(gradient) if source in operand.sources else None
            if d_operand is None:
                continue
            if operand in gradients:
                gradients[operand] = gradients[operand] + d_operand
            else:
                gradients[operand] = d_operand
                heappush(waiting, (operand.age, operand))
