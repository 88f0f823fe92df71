"""The coarse operations that updates are made of. Arrays are float32 with a row for each transition."""

import math

import numpy as np

from sb3_ext.nn.kernels.jit import kernel

LOWEST_LOG_STD = -20.0
HIGHEST_LOG_STD = 2.0
SQUASH_EPSILON = 1e-6
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def row_extremes(values: np.ndarray, sign: float, extremes: np.ndarray, is_extreme: np.ndarray) -> None:
    """Write each row's minimum (``sign=1``) or maximum (``sign=-1``), and a 1 at its index in ``is_extreme``. A NaN wins."""
    for row in range(len(values)):
        best = 0
        for column in range(1, values.shape[1]):
            if sign * values[row, column] < sign * values[row, best] or math.isnan(values[row, column]):
                best = column
        extremes[row, 0] = values[row, best]
        is_extreme[row, best] = 1.0


@kernel
def take_columns(values: np.ndarray, columns: np.ndarray, taken: np.ndarray, is_taken: np.ndarray) -> None:
    """Write ``values[row, columns[row, 0]]``, and a 1 at its index in ``is_taken``. An index out of range gives NaN."""
    for row in range(len(values)):
        taken[row, 0] = math.nan
        for column in range(values.shape[1]):
            if column == columns[row, 0]:
                taken[row, 0] = values[row, column]
                is_taken[row, column] = 1.0


@kernel
def chain_rule(slopes: np.ndarray, gradient: np.ndarray, products: np.ndarray) -> None:
    """Write ``slopes * gradient``, with the columns of ``gradient`` tiled to the width of ``slopes``."""
    for column in range(slopes.shape[1]):
        source = column % gradient.shape[1]
        for row in range(len(slopes)):
            products[row, column] = slopes[row, column] * gradient[row, source]


@kernel
def soft_policy_loss(
    values: np.ndarray, log_probs: np.ndarray, ent_coef: float, value_slopes: np.ndarray, log_prob_slopes: np.ndarray
) -> float:
    """``mean(ent_coef * log_probs - values)``. The last two arrays get its gradients. All arrays are ``(batch, 1)``."""
    share = np.float32(1.0 / len(values))
    loss = 0.0
    for row in range(len(values)):
        loss += ent_coef * log_probs[row, 0] - values[row, 0]
        value_slopes[row, 0] = -share
        log_prob_slopes[row, 0] = share * np.float32(ent_coef)
    return loss / len(values)


@kernel
def huber_loss(
    values: np.ndarray, targets: np.ndarray, weights: np.ndarray, threshold: float, scale: float, slopes: np.ndarray
) -> float:
    """``scale`` times the mean over all of ``values`` of ``weight * huber(value - target)``. ``slopes`` gets its gradient.

    :param targets: ``(batch, 1)``.
    :param weights: ``(batch, 1)``, or empty if all are 1.
    """
    loss = 0.0
    for row in range(len(values)):
        weight = (weights[row, 0] if len(weights) else 1.0) / values.size
        for column in range(values.shape[1]):
            error = np.float64(values[row, column] - targets[row, 0])
            clipped = min(max(error, -threshold), threshold)
            loss += weight * clipped * (error - 0.5 * clipped)
            slopes[row, column] = np.float32(weight * clipped) * np.float32(scale)
    return scale * loss


@kernel
def quantile_loss(
    quantiles: np.ndarray, levels: np.ndarray, targets: np.ndarray, weights: np.ndarray, slopes: np.ndarray
) -> float:
    """The mean over all pairs of a quantile and a target of ``weight * |level - (target < quantile)| * huber(error)``.

    :param levels: One for each column of ``quantiles``.
    :param weights: ``(batch, 1)``, or empty if all are 1.
    """
    zero = np.float32(0.0)
    half = np.float32(0.5)
    one = np.float32(1.0)
    loss = 0.0
    for row in range(len(quantiles)):
        weight = (weights[row, 0] if len(weights) else 1.0) / (quantiles.size * targets.shape[1])
        for column in range(quantiles.shape[1]):
            quantile = quantiles[row, column]
            level = levels[column]
            total = zero
            slope = zero
            for target in range(targets.shape[1]):
                error = quantile - targets[row, target]
                clipped = one if error > one else error
                clipped = -one if clipped < -one else clipped
                push = clipped * (one - level if error > zero else level)
                total += push * (error - half * clipped)
                slope += push
            loss += weight * total
            slopes[row, column] = weight * slope
    return loss


@kernel
def squashed_gaussian(
    heads: np.ndarray, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray, slopes: np.ndarray
) -> None:
    """Write ``tanh(mean + std * noise)``, and its log-density, ``(batch, 1)``.

    :param heads: The means, and then the log standard deviations, ``(batch, 2 * n_actions)``.
    :param slopes: Gets ``d actions / d heads``, and then ``d log_probs / d heads``, ``(2, *heads.shape)``.
    """
    n_actions = noise.shape[1]
    for row in range(len(noise)):
        log_prob = 0.0
        for action in range(n_actions):
            unclipped = heads[row, n_actions + action]
            is_free = not (unclipped < LOWEST_LOG_STD or unclipped > HIGHEST_LOG_STD)
            log_std = unclipped if is_free else np.float32(LOWEST_LOG_STD if unclipped < 0 else HIGHEST_LOG_STD)
            offset = np.exp(log_std) * noise[row, action]
            # The exponential takes half the time of the library's tanh.
            squashed = np.float32(1.0 - 2.0 / (math.exp(2.0 * (heads[row, action] + offset)) + 1.0))
            squash_slope = np.float32(1.0) - squashed * squashed
            actions[row, action] = squashed
            log_prob -= 0.5 * noise[row, action] ** 2 + log_std + LOG_ROOT_TWO_PI
            log_prob -= np.log(squash_slope + np.float32(SQUASH_EPSILON))
            density_slope = 2.0 * squashed * squash_slope / (squash_slope + SQUASH_EPSILON)
            slopes[0, row, action] = squash_slope
            slopes[0, row, n_actions + action] = squash_slope * offset if is_free else 0.0
            slopes[1, row, action] = density_slope
            slopes[1, row, n_actions + action] = density_slope * offset - 1.0 if is_free else 0.0
        log_probs[row, 0] = log_prob


@kernel
def row_products(left: np.ndarray, right: np.ndarray, products: np.ndarray) -> None:
    """Write ``left @ right.T``. Unlike BLAS, it starts no threads."""
    for row in range(len(left)):
        for column in range(len(right)):
            total = np.float32(0.0)
            for term in range(left.shape[1]):
                total += left[row, term] * right[column, term]
            products[row, column] = total


@kernel
def add_mixed_rows(shares: np.ndarray, rows: np.ndarray, mixtures: np.ndarray) -> None:
    """Add ``shares @ rows`` to ``mixtures``."""
    for mixture in range(len(shares)):
        for row in range(len(rows)):
            share = shares[mixture, row]
            for column in range(rows.shape[1]):
                mixtures[mixture, column] += share * rows[row, column]


@kernel
def _add_rows(rows: np.ndarray, groups: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(rows)):
        total = sums[groups[row]]
        for column in range(rows.shape[1]):
            total[column] += rows[row, column]


def sum_rows_by_group(rows: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """The sum of each group's rows, ``(n_groups, n_columns)``. ``groups`` holds each row's group index."""
    sums = np.zeros((n_groups, rows.shape[1]), np.float32)
    _add_rows(rows, groups, sums)
    return sums
