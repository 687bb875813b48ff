"""The compiled loops of a window's running statistics. Voxels are rows, and classes columns.

Values are ranked as whole numbers, which the processor compares many at once. Floats rank as their bits do, so each
value's class takes the place of its last bits. Of 256 classes, values within 0.003% of each other count as tied, and
the first wins, as in an argmax.
"""

import math

import numpy as np
from numpy import float32, int32

from monai_uq.uncertainty.compiled import compiled

# The processor overlaps the work of so many rows, where one row's steps would each wait for the last.
_ROWS_AT_ONCE = 4
_LOWEST_KEY = -(2**31)
_LOG2_OF_E = 1 / math.log(2)
# The polynomial that is nearest to 2 ** x between -0.5 and 0.5, from the highest power. It errs by 1e-7.
_POWER_OF_TWO = tuple(map(float32, (1.546145e-4, 1.340043e-3, 9.618057e-3, 5.550327e-2, 0.2402265, 0.6931472, 1)))


@compiled
def add_softmax(logits: np.ndarray, sums: np.ndarray, squares: np.ndarray, votes: np.ndarray) -> None:
    """Add a softmax to ``sums`` (n, K), its squared length to ``squares`` (n,), and its label to ``votes``."""
    num_classes, bits = logits.shape[1], logits.view(int32)
    class_bits = _class_bits(num_classes)
    powers = np.empty((_ROWS_AT_ONCE, num_classes), float32)
    largest, scales = np.empty(_ROWS_AT_ONCE, float32), np.empty(_ROWS_AT_ONCE, float32)
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(logits) - start)
        for row in range(count):
            best = int32(_LOWEST_KEY)
            for column in range(num_classes):
                best = max(best, _key(bits[start + row, column], column, class_bits))
            winner = ~best & class_bits
            largest[row] = logits[start + row, winner]
            votes[start + row, winner] += 1
        for row in range(count):
            # From 0, the first squares could be subnormal numbers, which are slow.
            total, total_of_squares, shift = float32(0), float32(1e-20), largest[row]
            for column in range(num_classes):
                power = _exp(logits[start + row, column] - shift)
                powers[row, column] = power
                total += power
                total_of_squares += power * power
            scales[row] = float32(1) / total
            squares[start + row] += total_of_squares * scales[row] * scales[row]
        for row in range(count):
            scale = scales[row]
            for column in range(num_classes):
                sums[start + row, column] += powers[row, column] * scale


@compiled
def take_likeliest(
    sums: np.ndarray,
    votes: np.ndarray,
    classes: np.ndarray,
    their_sums: np.ndarray,
    their_votes: np.ndarray,
    squared_lengths: np.ndarray,
) -> None:
    """Fill in the ``classes`` (n, few) with the largest ``sums`` (n, K), in falling order, and what they hold."""
    num_classes, bits = sums.shape[1], sums.view(int32)
    class_bits = _class_bits(num_classes)
    # Padded to whole vectors of the processor, since each row is searched many times.
    keys = np.full((_ROWS_AT_ONCE, -(-num_classes // 64) * 64), _LOWEST_KEY, int32)
    last_keys = np.empty(_ROWS_AT_ONCE, int32)
    for start in range(0, len(sums), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(sums) - start)
        for row in range(count):
            total = float32(0)
            for column in range(num_classes):
                keys[row, column] = _key(bits[start + row, column], column, class_bits)
                total += sums[start + row, column] * sums[start + row, column]
            squared_lengths[start + row], last_keys[row] = total, 2**31 - 1
        for rank in range(classes.shape[1]):
            for row in range(count):
                best, last = int32(_LOWEST_KEY), last_keys[row]
                for column in range(keys.shape[1]):
                    best = max(best, keys[row, column] if keys[row, column] < last else int32(_LOWEST_KEY))
                # Among NaNs the search can end in the padding.
                last_keys[row], found = best, min(~best & class_bits, num_classes - 1)
                classes[start + row, rank] = found
                their_sums[start + row, rank] = sums[start + row, found]
                their_votes[start + row, rank] = votes[start + row, found]


@compiled
def _class_bits(num_classes: int) -> int32:
    return int32(2 ** int(np.ceil(np.log2(num_classes))) - 1)


@compiled
def _key(bits: int32, column: int, class_bits: int32) -> int32:
    # Negative floats rank against their bits.
    in_order = int32(bits ^ (int32(bits >> 31) & 0x7FFFFFFF))
    return int32(int32(in_order | class_bits) - int32(column))


@compiled
def _exp(exponent: float32) -> float32:
    """Return an exponential between 1e-30 and 1e9. The C library's takes one value at a time, which is slow."""
    exponent = float32(-69) if exponent < float32(-69) else exponent
    exponent = float32(20) if exponent > float32(20) else exponent
    of_two = exponent * float32(_LOG2_OF_E)
    whole = np.floor(of_two + float32(0.5))
    rest, power = of_two - whole, _POWER_OF_TWO[0]
    for coefficient in _POWER_OF_TWO[1:]:
        power = power * rest + coefficient
    # The whole part is written into the exponent's bits.
    return power * int32((whole + float32(127)) * float32(1 << 23)).view(float32)
