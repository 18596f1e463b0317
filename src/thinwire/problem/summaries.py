"""Kernels that summarise rows: moments, lengths and counts."""

import numpy as np

from thinwire._utils.jit import exact_kernel, kernel
from thinwire.problem.chunks import BASE, FIRST, INDICES, LAST, minus, open_chunk, row_entries


@kernel
def column_moments(line: np.ndarray, weights: np.ndarray, width: int) -> tuple[float, np.ndarray, np.ndarray]:
    """A chunk's weight, and its columns' means and variances. Sums about its heaviest row keep their digits."""
    values, indices, starts = open_chunk(line)
    first, total, means, variances = line[FIRST], 0.0, np.zeros(width), np.zeros(width)
    while first < line[LAST] and weights[line[BASE] + first] == 0:
        first += 1
    if first == line[LAST]:
        return total, means, variances
    heaviest = first
    for row in range(first, line[LAST]):
        heaviest = row if weights[line[BASE] + row] > weights[line[BASE] + heaviest] else heaviest
    if line[INDICES] == 0:
        origin = values[heaviest * width : (heaviest + 1) * width].astype(np.float64)
        for row in range(first, line[LAST]):
            weight, x = weights[line[BASE] + row], values[row * width : (row + 1) * width]
            total += weight
            for j in range(width):
                offset = minus(x[j], origin[j])
                means[j] += weight * offset
                variances[j] += weight * offset * offset
    else:
        sums, origin = np.zeros((width, 4)), np.empty(width)  # origin, then the weight and two sums of stored entries
        for at in row_entries(starts, heaviest):
            sums[indices[at], 0] = values[at]
        for row in range(first, line[LAST]):
            weight = weights[line[BASE] + row]
            total += weight
            for at in row_entries(starts, row):
                column = indices[at]
                offset = minus(values[at], sums[column, 0])
                sums[column, 1] += weight
                sums[column, 2] += weight * offset
                sums[column, 3] += weight * offset * offset
        for j in range(width):
            origin[j], absent = sums[j, 0], minus(total, sums[j, 1])
            means[j], variances[j] = sums[j, 2] - absent * origin[j], sums[j, 3] + absent * origin[j] ** 2
    for j in range(width):
        offset = means[j] / total
        means[j], variances[j] = origin[j] + offset, max(variances[j] / total - offset * offset, 0.0)
    return total, means, variances


@kernel
def squared_norms(table: np.ndarray, scaling: np.ndarray, count: int) -> np.ndarray:
    """Each row's squared length, with its columns centred and scaled."""
    norms, width = np.empty(count), scaling.shape[1]
    empty_row = 0.0
    for j in range(width):
        empty_row += (scaling[0, j] * scaling[1, j]) ** 2
    for line in table:
        values, indices, starts = open_chunk(line)
        for row in range(line[FIRST], line[LAST]):
            if line[INDICES] == 0:
                norm, x = 0.0, values[row * width : (row + 1) * width]
                for j in range(width):
                    norm += (minus(x[j], scaling[1, j]) * scaling[0, j]) ** 2
            else:
                norm = empty_row
                for at in row_entries(starts, row):
                    norm += values[at] * (values[at] - 2 * scaling[1, indices[at]]) * scaling[0, indices[at]] ** 2
            norms[line[BASE] + row] = max(norm, 0.0)
    return norms


@exact_kernel
def entry_counts(line: np.ndarray, width: int) -> np.ndarray:
    """How many of a chunk's rows store each column."""
    _, indices, starts = open_chunk(line)
    counts = np.full(width, 0 if line[INDICES] else line[LAST] - line[FIRST], np.int32)
    if line[INDICES]:
        for at in range(np.uint64(starts[line[FIRST]]), np.uint64(starts[line[LAST]])):
            counts[indices[at]] += 1
    return counts


@kernel
def weighted_sums(starts: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Each node's sum of weight times value."""
    sums = np.empty(starts.size - 1)
    for node in range(sums.size):
        total = 0.0
        for row in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            total += weights[row] * values[row]
        sums[node] = total
    return sums
