"""A sum tree and a min tree over the same leaves, to sample in proportion to priorities.

Node ``i`` has the children ``FAN * i + 1`` to ``FAN * i + FAN``, so a million leaves are five levels down. ``sums`` holds the
inner nodes and then the leaves, and ``mins`` only the inner nodes. In both, 0 marks an empty node. A node is always
recomputed from its children, so no rounding error builds up.
"""

import numpy as np

from sb3_ext.nn.kernels.jit import helper, kernel

FAN = 16


def empty_trees(n_leaves: int) -> tuple[np.ndarray, np.ndarray]:
    """``sums`` and ``mins``. Leaf ``k`` is ``sums[len(mins) + k]``."""
    n_inner = max(-(-(n_leaves - 1) // (FAN - 1)), 1)
    return np.zeros(FAN * n_inner + 1), np.zeros(n_inner)


@helper
def _set_leaf(sums: np.ndarray, mins: np.ndarray, leaf: int, value: float) -> None:
    node = len(mins) + leaf
    sums[node] = value
    while node > 0:
        node = (node - 1) // FAN
        total = 0.0
        least = 0.0
        for child in range(FAN * node + 1, FAN * node + FAN + 1):
            total += sums[child]
            own = mins[child] if child < len(mins) else sums[child]
            least = own if own > 0.0 and (least == 0.0 or own < least) else least
        sums[node] = total
        mins[node] = least


@kernel
def set_leaves(sums: np.ndarray, mins: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    """Set ``leaves`` to ``values``. If a leaf is listed twice, its last value wins."""
    for index in range(len(leaves)):
        _set_leaf(sums, mins, leaves[index], values[index])


@kernel
def fill_leaves(sums: np.ndarray, mins: np.ndarray, start: int, stop: int, value: float) -> None:
    """Set the leaves from ``start`` up to ``stop`` to ``value``."""
    for leaf in range(start, stop):
        _set_leaf(sums, mins, leaf, value)


@kernel
def draw_leaves(
    sums: np.ndarray, mins: np.ndarray, uniform: np.ndarray, beta: float, leaves: np.ndarray, weights: np.ndarray
) -> None:
    """Stratified sampling: fill ``leaves`` with one leaf from each of ``len(uniform)`` equal slices of the total.

    ``weights`` gets the importance-sampling weights, ``(priority / min_priority) ** -beta``.
    """
    for index in range(len(uniform)):
        mass = (index + uniform[index]) * (sums[0] / len(uniform))
        node = 0
        while node < len(mins):
            # Should rounding carry the mass past every child, the last one that is not empty is taken.
            first = node = FAN * node + 1
            for child in range(first, first + FAN):
                if sums[child] > 0.0:
                    node = child
                    if mass < sums[child]:
                        break
                    mass -= sums[child]
            else:
                mass = np.inf
        leaves[index] = node - len(mins)
        weights[index] = (sums[node] / mins[0]) ** -beta
