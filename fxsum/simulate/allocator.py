"""torch's caching allocator on one stream, as c10/cuda/CUDACachingAllocator.cpp has it."""

from __future__ import annotations

from bisect import bisect_left, insort
from math import inf

_MIB = 2**20
_LEAST_BLOCK = 512
_MOST_SMALL = _MIB  # the largest request that goes to the small pool
_SMALL_SEGMENT, _LARGE_SEGMENT = 2 * _MIB, 20 * _MIB
_LEAST_ALONE = 10 * _MIB  # a request from here on gets a segment of its own size
_ADDRESS_BITS = 96
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1


def _rounded_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Allocator:
    """Takes segments from CUDA, cuts blocks from them by best fit, and keeps them when freed.

    Before it would pass `limit` it gives its unused segments back. Where torch would then run out
    of memory, it raises the limit instead.
    """

    _most_unsplit = _MOST_SMALL  # a large block keeps a rest up to this size

    def __init__(self, limit: float = inf) -> None:
        self.limit, self.reserved_bytes = limit, 0
        self.next_address = _SMALL_SEGMENT  # that CUDA will give
        self.segments: dict[int, int] = {}  # sizes by address, as the next two
        self.blocks: dict[int, int] = {}  # those in use
        self.free_blocks: dict[int, int] = {}
        self._free_before: dict[int, int] = {}  # each free block's address, by its end
        # The free blocks of the small and of the large pool, sorted by size and then by address.
        self._pools: tuple[list[int], list[int]] = ([], [])

    def allocate(self, nbytes: int) -> int:
        """Return the address of a new block of at least one byte."""
        size = -(-nbytes // _LEAST_BLOCK) * _LEAST_BLOCK
        pool = self._pools[size > _MOST_SMALL]
        at = bisect_left(pool, size << _ADDRESS_BITS)
        if at < len(pool):
            address = pool.pop(at) & _ADDRESS_MASK
            room = self.free_blocks.pop(address)
            del self._free_before[address + room]
        else:
            address, room = self._grow(size)
        rest = room - size
        if rest > (self._most_unsplit if size > _MOST_SMALL else 0):
            self.free_blocks[address + size] = rest
            self._free_before[address + room] = address + size
            insort(pool, rest << _ADDRESS_BITS | address + size)
            room = size
        self.blocks[address] = room
        return address

    def free(self, address: int) -> None:
        """Give a block back to its pool, merged with its free neighbours in the segment."""
        size, free = self.blocks.pop(address), self.free_blocks
        pool, end = self._pools[size > _MOST_SMALL], address + size
        if end in free and end not in self.segments:
            size = free.pop(end)
            del pool[bisect_left(pool, size << _ADDRESS_BITS | end)]
            end += size
        if address in self._free_before and address not in self.segments:
            address = self._free_before.pop(address)
            del pool[bisect_left(pool, free[address] << _ADDRESS_BITS | address)]
        free[address], self._free_before[end] = end - address, address
        insort(pool, end - address << _ADDRESS_BITS | address)

    def is_small(self, segment: int) -> bool:
        """Whether the segment at an address belongs to the small pool."""
        return self.segments[segment] == _SMALL_SEGMENT

    def _grow(self, size: int) -> tuple[int, int]:
        """Get memory from CUDA for a block. Returns the address and the size of the room for it."""
        if size <= _MOST_SMALL:
            room = _SMALL_SEGMENT
        else:
            room = _LARGE_SEGMENT if size < _LEAST_ALONE else _rounded_up(size, _SMALL_SEGMENT)
        if self.reserved_bytes + room > self.limit:
            self._release_unused()
            self.limit = max(self.limit, self.reserved_bytes + room)
        address, self.next_address = self.next_address, self.next_address + room
        self.segments[address] = room
        self.reserved_bytes += room
        return address, room

    def _release_unused(self) -> None:
        unused = dict(it for it in self.free_blocks.items() if self.segments.get(it[0]) == it[1])
        for address, size in unused.items():
            del self.segments[address], self.free_blocks[address], self._free_before[address + size]
            self.reserved_bytes -= size
        for pool in self._pools if unused else ():
            pool[:] = [entry for entry in pool if entry & _ADDRESS_MASK not in unused]


class ExpandableAllocator(Allocator):
    """With `expandable_segments`: each pool is one segment, which grows page by page.

    The free end of a segment is used only when no other block is large enough.
    """

    _most_unsplit = 0
    _PAGES = _SMALL_SEGMENT, _LARGE_SEGMENT
    _STARTS = _SMALL_SEGMENT, _LARGE_SEGMENT * 2**24

    def __init__(self) -> None:
        super().__init__()
        self._tops = list(self._STARTS)  # where each pool's free end begins

    def is_small(self, segment: int) -> bool:
        return segment == self._STARTS[0]

    def _grow(self, size: int) -> tuple[int, int]:
        is_large = size > _MOST_SMALL
        start, address = self._STARTS[is_large], self._tops[is_large]
        self._tops[is_large] += size
        mapped = _rounded_up(address + size - start, self._PAGES[is_large])
        if (more := mapped - self.segments.get(start, 0)) > 0:
            self.segments[start] = mapped
            self.reserved_bytes += more
        return address, size

    def free(self, address: int) -> None:
        is_large = self.blocks[address] > _MOST_SMALL
        super().free(address)
        if (start := self._free_before.pop(self._tops[is_large], None)) is not None:
            self._pools[is_large].remove(self.free_blocks.pop(start) << _ADDRESS_BITS | start)
            self._tops[is_large] = start

    @property
    def pinned_bytes(self) -> int:
        """The bytes of the pages that are in use. Short of memory, it unmaps all others."""
        ends = zip(self._STARTS, self._tops, self._PAGES, strict=True)
        total = sum(_rounded_up(top - start, page) for start, top, page in ends)
        for address, size in self.free_blocks.items():
            page = self._PAGES[address >= self._STARTS[1]]
            total -= max((address + size) // page * page - _rounded_up(address, page), 0)
        return total
