"""The search for the largest size that fits, in few traces."""

from collections.abc import Callable, Iterable

from fxsum.errors import FxsumError

Peak = Callable[[int], int | None]  # from a size to its bytes, or None if it does not run
_FIRST_SIZES = (1, 2, 32, 224, 512, 480, 384, 640)  # tried in turn, until one runs
# Strides, patches and windows let some models run only on the multiples of such a step.
_STEPS = sorted(odd << n for odd in (1, 3, 5, 7) for n in range(10) if odd << n <= 640)[::-1]
_LARGEST_SIZE = 2**40
_LONGEST_LEAP = 16  # grow gradually, to hit a model's own size limit while traces are cheap


class _Search:
    def __init__(self, peak: Peak, budget: int) -> None:
        self._peak, self._budget = peak, budget
        self._failed: set[int] = set()
        self.peaks: list[tuple[int, int]] = []
        self.fitting, self.too_large = 0, _LARGEST_SIZE + 1

    def fits(self, size: int) -> bool:
        """Whether a size runs within the budget. Record its peak, and update the bounds."""
        if size >= self.too_large or size in self._failed:
            return False
        found = self._peak(size)
        if found is None:
            self._failed.add(size)
            return False
        self.peaks.append((size, found))
        if found <= self._budget:
            self.fitting = size
        else:
            self.too_large = size
        return found <= self._budget

    def _guess(self) -> int:
        """Estimate the size that meets the budget, from a line through the last two peaks."""
        (x0, y0), (x1, y1) = self.peaks[-2:] if len(self.peaks) > 1 else self.peaks * 2
        return x1 + (self._budget - y1) * (x1 - x0) // (y1 - y0) if y1 != y0 else self.too_large

    def narrow(self, step: int) -> None:
        """Search the multiples of `step` for one that fits while the next fails or is too large."""
        low, high = self.fitting // step, -(-self.too_large // step)
        widths = [high - low]
        while high - low > 1:
            guess = self._guess() // step
            is_slow = len(widths) > 3 and 2 * widths[-1] > widths[-4]
            if high * step > _LARGEST_SIZE:
                guess = min(max(guess, 2 * low) if is_slow else guess, _LONGEST_LEAP * low)
            elif is_slow or not low <= guess <= high:
                guess = (low + high) // 2
            guess = min(max(guess, low + 1), high - 1)
            low, high = (guess, high) if self.fits(guess * step) else (low, guess)
            widths.append(high - low)


def _searched(peak: Peak, budget: int, first_sizes: Iterable[int] = ()) -> _Search:
    search = _Search(peak, budget)
    for size in first_sizes:
        search.fits(size)
    for size in _FIRST_SIZES:
        if not search.peaks:
            search.fits(size)
    if search.peaks:
        search.narrow(1)
        for step in _STEPS:
            if search.fits((search.fitting // step + 1) * step):
                search.narrow(step)
    return search


def largest_within(peak: Peak, forecast: Peak, budget: int, name: str) -> int | None:
    """Return the largest size whose peak is within the budget: 0 if none is, None if none runs.

    `forecast` is a quick guess at `peak`, which only says where to start. `name` names the size in
    error messages.
    """
    guessed = _searched(forecast, budget)
    bounds = (size for size in (guessed.fitting, guessed.too_large) if 0 < size < _LARGEST_SIZE)
    search = _searched(peak, budget, bounds)
    if search.fitting >= _LARGEST_SIZE:
        raise FxsumError(f"Memory does not grow with {name}, so no size is the largest.")
    return search.fitting if search.peaks else None
