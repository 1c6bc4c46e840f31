"""The caching allocator, by the rules in torch's source and against a naive one."""

import random
from itertools import pairwise

import pytest
import torch
from torch import nn

import fxsum
from fxsum.dag.events import NO_NODE, Events
from fxsum.simulate.allocator import Allocator, ExpandableAllocator
from fxsum.simulate.replay import Replay
from tests.reference import small_llama

MIB = 2**20


@pytest.mark.parametrize(
    "nbytes, block, segment",
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 512, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not split off
    ],
)
def test_rounding(nbytes, block, segment):
    allocator = Allocator()
    address = allocator.allocate(nbytes)
    assert (allocator.blocks[address], allocator.reserved_bytes) == (block, segment)


class Naive:
    """Finds the gaps of every segment anew for each request."""

    def __init__(self):
        self.segments, self.blocks, self.end = [], {}, 2 * MIB

    def allocate(self, nbytes):
        size, gaps = (nbytes + 511) // 512 * 512, []
        for start, stop, is_small in self.segments:
            inside = sorted(it for it in self.blocks.items() if start <= it[0] < stop)
            for (_, left), (right, _) in pairwise([(0, start), *inside, (stop, 0)]):
                if is_small == (size <= MIB) and right - left >= size:
                    gaps.append((right - left, left))
        if not gaps:
            whole = -(-size // (2 * MIB)) * 2 * MIB
            room = 20 * MIB if MIB < size < 10 * MIB else whole
            self.segments.append((self.end, self.end + room, size <= MIB))
            gaps, self.end = [(room, self.end)], self.end + room
        room, address = min(gaps)
        self.blocks[address] = address + (room if size > MIB >= room - size else size)
        return address


def requests(seed, count=300):
    """Yield a size to allocate, or a number from 0 to 1 that picks a block to free."""
    draw = random.Random(seed)
    for _ in range(count):
        yield draw.random() if draw.random() < 0.45 else int(2 ** draw.uniform(8, 26))


@pytest.mark.parametrize("seed", range(5))
def test_it_places_blocks_as_a_naive_best_fit_does(seed):
    allocator, naive = Allocator(), Naive()
    for request in requests(seed):
        if isinstance(request, int):
            assert allocator.allocate(request) == naive.allocate(request)
        elif naive.blocks:
            address = list(naive.blocks)[int(request * len(naive.blocks))]
            allocator.free(address)
            del naive.blocks[address]
    assert allocator.reserved_bytes == sum(stop - start for start, stop, _ in naive.segments)


@pytest.mark.parametrize("make", [lambda: Allocator(0), ExpandableAllocator])
@pytest.mark.parametrize("seed", range(5))
def test_blocks_lie_apart_and_inside_segments(make, seed):
    allocator, live = make(), {}
    for request in requests(seed):
        if isinstance(request, int):
            live[allocator.allocate(request)] = request
        elif live:
            address = list(live)[int(request * len(live))]
            allocator.free(address)
            del live[address]
        assert all(at + size <= after for (at, size), (after, _) in pairwise(sorted(live.items())))
    segments = allocator.segments.items()
    for at, size in live.items():
        assert any(start <= at and at + size <= start + room for start, room in segments)
    if isinstance(allocator, ExpandableAllocator):
        pages = {
            (page, unit)
            for at, size in live.items()
            for unit in [20 * MIB if size > MIB else 2 * MIB]
            for page in range(at // unit, (at + size - 1) // unit + 1)
        }
        assert allocator.pinned_bytes == sum(unit for _, unit in pages)


def footprint(*changes, weights=(), is_expandable=False):
    changes = [(allocation, mib * MIB) for allocation, mib in changes]
    events = Events(changes, [(0, len(changes), "forward", NO_NODE)], {}, sum(weights) * MIB)
    found = Replay(events, [mib * MIB for mib in weights]).footprint(is_expandable)
    return tuple(nbytes / MIB for nbytes in found)


def test_unused_segments_are_given_back_before_it_gives_up():
    growing = (0, 100), (0, -100), (1, 200)
    assert footprint(*growing) == (300, 200)
    assert footprint(*growing, is_expandable=True) == (200, 200)


def test_a_small_tensor_pins_a_large_segment():
    pinned = (0, 100), (0, -100), (1, 20), (2, 120)
    assert footprint(*pinned) == (220, 220)
    assert footprint(*pinned, is_expandable=True) == (140, 140)


def test_a_dropped_weight_makes_room():
    assert footprint((-1, -100), (0, 100), weights=(100, 40)) == (140, 140)


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_environment_turns_on_expandable_segments(variable, monkeypatch):
    with fxsum.empty_weights():
        model = nn.Sequential(*(nn.Linear(1024, 1024 * n, bias=False) for n in (1, 3)))
    report = fxsum.analyze(model, (2560, 1024), gpu="h100")
    monkeypatch.setenv(variable, "max_split_size_mb:512, expandable_segments:True")
    # Weights of 4 and 12 MiB, and tensors of 10, 10 and 30, take four pages of 20.
    assert report.on("h100").estimate.reserved_bytes == 80 * MIB
    assert report.estimate.reserved_bytes == (20 + 10 + 10 + 30) * MIB
    assert "with expandable segments" in str(report.on("h100"))


def test_near_the_limit_the_verdict_says_how_near():
    report = fxsum.analyze(nn.Linear(8, 8), (1, 8))  # one segment of 2 MiB, and the context
    for mib, words in (
        (780, "10 MiB to spare"),
        (760, "10 MiB too much"),
        (1024, "of 1 GiB\n"),
    ):
        assert words in str(report.on(fxsum.Gpu("small", mib / 1024, 100, 1)))


def test_a_generation_needs_room_for_its_whole_cache():
    with fxsum.empty_weights():
        model = small_llama(num_hidden_layers=2)
    report = fxsum.analyze(model, fxsum.Spec((512, 4), torch.long), generate=1024, gpu="h100")
    least = report.estimate.memory_bytes - 768 * MIB
    assert report.generation.peak_bytes <= least < 1.3 * report.generation.peak_bytes
    assert report.estimate.reserved_bytes > 2 * report.generation.cache_bytes
