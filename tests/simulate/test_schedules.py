"""Schedules against torch.distributed.pipelining, and their times against the textbook's."""

from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.distributed.pipelining import schedules

from fxsum.simulate.cluster.schedules import Durations, Schedule, ends_of, played


def torchs_order(schedule):
    """Ask torch's classes for their orders, without the stages that they would run."""
    kinds = {"gpipe": "ScheduleGPipe", "1f1b": "Schedule1F1B"}
    name, stages, chunks, batches = schedule
    if name in kinds:
        kind = getattr(schedules, kinds[name])
        if "_get_pipeline_order" not in vars(kind):
            pytest.skip("this torch does not state the order")
        ranks = kind._get_pipeline_order(
            SimpleNamespace(_num_stages=stages, _n_microbatches=batches)
        )
    else:
        rounds = max(1, batches // stages)
        sizes = SimpleNamespace(
            pp_group_size=stages, n_local_stages=chunks, _n_microbatches=batches,
            microbatches_per_round=batches // rounds,
        )  # fmt: skip
        order = schedules.ScheduleInterleaved1F1B._calculate_single_rank_operations
        ranks = {rank: order(sizes, rank) for rank in range(stages)}
    return [
        [
            (it.computation_type.name == "FORWARD", it.stage_index, it.microbatch_index)
            for it in ranks[rank]
            if it is not None and it.microbatch_index is not None
        ]
        for rank in range(stages)
    ]


@st.composite
def any_schedule(draw, least_batches=1):
    name, stages = draw(st.sampled_from(["gpipe", "1f1b", "interleaved"])), draw(st.integers(2, 6))
    batches = draw(st.integers(max(least_batches * stages, 1), 40))
    assume(name != "interleaved" or batches % max(batches // stages, 1) == 0)
    return Schedule(name, stages, draw(st.integers(2, 3)) if name == "interleaved" else 1, batches)


@given(any_schedule())
def test_the_order_is_torchs(schedule):
    fields = 2 if schedule.name == "1f1b" else 3  # its listing misnumbers the last stage's batches
    for stage, theirs in enumerate(torchs_order(schedule)):
        assert [it[:fields] for it in schedule.actions(stage)] == [it[:fields] for it in theirs]


@given(any_schedule(least_batches=0), st.randoms(use_true_random=False))
def test_every_turn_runs_after_its_input_has_arrived(schedule, random):
    count = schedule.stages * schedule.chunks
    durations = Durations(*([random.uniform(0.1, 1) for _ in range(count)] for _ in range(3)))
    turns = {turn.action: turn for stage in played(schedule, durations) for turn in stage}
    assert len(turns) == 2 * count * schedule.batches
    for (is_forward, chunk, batch), turn in turns.items():
        sender = chunk - 1 if is_forward else chunk + 1
        if 0 <= sender < count:
            arrival = turns[is_forward, sender, batch].stop + durations.send[min(chunk, sender)]
            assert turn.start >= arrival


@pytest.mark.parametrize(
    "name, chunks, batches",
    [
        ("gpipe", 1, 7),
        ("1f1b", 1, 2),
        ("1f1b", 1, 999),
        ("interleaved", 3, 8),
        ("interleaved", 2, 400),
    ],
)
def test_the_bubble_of_equal_stages(name, chunks, batches):
    """Narayanan et al. 2021: a step takes m + (p - 1) / v micro-batches."""
    durations = Durations([1 / chunks] * 4 * chunks, [2 / chunks] * 4 * chunks, [0] * 4 * chunks)
    seconds = max(ends_of(Schedule(name, 4, chunks, batches), durations))
    assert seconds == pytest.approx(3 * (batches + 3 / chunks))
