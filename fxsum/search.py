"""The search for the largest size that fits, in few traces."""

from collections.abc import Callable

from fxsum.errors import FxsumError

_FIRST_SIZES = (1, 2, 32, 224, 512)  # tried in turn, until one runs
_LARGEST_SIZE = 2**40


def largest_within(peak: Callable[[int], int | None], budget: int, name: str) -> int | None:
    """The largest size with a peak within the budget, or 0; None if no size runs at all.

    `peak` gives None for a size that does not run. `name` is what the size is of.
    """
    low, high = 0, _LARGEST_SIZE + 1  # the first fits, or is 0; the second does not
    peaks: list[tuple[int, int]] = []

    def try_size(size: int) -> None:
        nonlocal low, high
        found = peak(size)
        if found is not None:
            peaks.append((size, found))
        if found is not None and found <= budget:
            low = size
        elif peaks:  # before any has run, a size may be too small for the model
            high = size

    for size in _FIRST_SIZES:
        if not peaks:
            try_size(size)
    if not peaks:
        return None
    widths = [high - low]
    while high - low > 1:
        # The peak is close to linear in a size, so a line through the last two guesses well.
        (x0, y0), (x1, y1) = peaks[-2:] if len(peaks) > 1 else peaks * 2
        guess = x1 + (budget - y1) * (x1 - x0) // (y1 - y0) if y1 != y0 else high
        is_slow = len(widths) > 3 and 2 * widths[-1] > widths[-4]
        if high > _LARGEST_SIZE:
            # In bounded leaps, so that a limit of the model's own is met while it is cheap to see.
            guess = min(max(guess, 2 * low) if is_slow else guess, 64 * low)
        elif is_slow or not low <= guess <= high:
            guess = (low + high) // 2
        try_size(min(max(guess, low + 1), high - 1))
        widths.append(high - low)
    if low >= _LARGEST_SIZE:
        raise FxsumError(f"Memory does not grow with {name}, so no size is the largest.")
    return low
