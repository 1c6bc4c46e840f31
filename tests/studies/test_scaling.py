"""Formulas over named dimensions, and the largest size that fits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxsum
from fxsum import FxsumError, Spec
from fxsum.studies.search import largest_within
from tests.reference import Fn, small_llama

TOKENS = Spec(("batch", "seq"), torch.long)


@pytest.fixture(scope="module")
def llama():
    pytest.importorskip("transformers")
    return small_llama()


def test_a_language_models_formulas(llama):
    found = fxsum.scaling(llama, TOKENS)
    weights = 3 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 160) + 64 * 500
    # The rotary angles are one product for the whole batch, or none, by transformers' version.
    assert found.macs.terms[1, 1] == weights
    assert found.macs.terms[1, 2] == 3 * 2 * 64
    assert f"{weights:,}·batch·seq + 384·batch·seq²" in str(found)
    assert str(found.cache_bytes) == "768·batch·seq"
    assert found.macs(batch=3, seq=1000) == fxsum.analyze(llama, (3, 1000)).macs


def test_strides_restrict_a_formula():
    found = fxsum.scaling(nn.Conv2d(3, 8, 3, 2, 1), Spec(("batch", 3, "side", "side")))
    assert str(found.macs) == "54·batch·side², for side a multiple of 2"
    with pytest.raises(FxsumError, match="multiple of 2"):
        found.macs(batch=1, side=33)


def test_a_window_far_out_is_no_polynomial():
    found = fxsum.scaling(lambda x: x[:4096] @ x[:4096].T, Spec(("n", 8)))
    assert found.macs is None
    assert "no polynomial in n fits" in str(found)


@pytest.mark.parametrize("options", [{}, {"mode": "train", "optimizer": "adamw", "dtype": "bf16"}])
@pytest.mark.parametrize(("dimension", "other"), [("batch", {"seq": 64}), ("seq", {"batch": 2})])
def test_largest(llama, options, dimension, other):
    size = fxsum.scaling(llama, TOKENS).largest(dimension, memory="100MiB", **other, **options)

    def peak(size):
        sizes = other | {dimension: size}
        report = fxsum.analyze(llama, (sizes["batch"], sizes["seq"]), **options)
        return (report.training or report).peak_bytes

    assert peak(size) <= 100 * 2**20 < peak(size + 1)


def test_nothing_fits():
    assert fxsum.scaling(nn.Linear(100, 100), Spec(("n", 100))).largest("n", memory=1000) == 0


def test_a_table_of_positions_bounds_the_sequence():
    model = Fn(lambda m, x: m.table(torch.arange(len(x))), table=nn.Embedding(77, 2))
    assert fxsum.scaling(model, Spec(("seq",))).largest("seq", memory="1GiB") == 77


@given(st.integers(0, 10**6), st.integers(1, 10**4), st.integers(0, 50), st.integers(1, 10**11))
def test_the_search_is_right_and_short(fixed, linear, square, budget):
    calls = []

    def peak(n):
        calls.append(n)
        return max(fixed + linear * n, square * n * n)

    found = largest_within(peak, lambda size: None, budget, "n")
    assert len(calls) <= 45
    assert (found == 0 or peak(found) <= budget) and peak(found + 1) > budget


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"memory": "lots", "seq": 1}, "24GiB"),
        ({"memory": 1}, "seq needs a size"),
        ({"memory": -1, "seq": 1}, "no size"),
        ({"memory": 1, "seq": 1, "sq": 2}, "not an option"),
    ],
)
def test_bad_arguments(arguments, advice):
    with pytest.raises(FxsumError, match=advice):
        fxsum.scaling(nn.Embedding(4, 4), TOKENS).largest("batch", **arguments)


def test_no_named_dimension():
    with pytest.raises(FxsumError, match="named dimension"):
        fxsum.scaling(nn.Linear(4, 4), (1, 4))


@given(
    st.sampled_from([1, 2, 3, 8, 14, 16, 32, 160]), st.integers(1, 10**5), st.integers(640, 10**5)
)
def test_the_search_keeps_to_sizes_that_run(step, budget, longest):
    def peak(size):
        return None if size % step or size > longest else size

    found = largest_within(peak, lambda size: size * 0.9, budget, "n")  # a forecast that is off
    assert found == min(budget, longest) // step * step


@pytest.mark.parametrize("rows", [4096, 131_072])
def test_a_long_table_bounds_it_too(rows):
    with fxsum.empty_weights():
        model = Fn(lambda m, x: m.table(torch.arange(len(x))), table=nn.Embedding(rows, 2))
    assert fxsum.scaling(model, Spec(("seq",))).largest("seq", memory="80GiB") == rows


def test_a_window_in_a_loop_restricts_a_formula():
    def windowed(x):
        return [x[max(n - 49, 0) : n + 1] @ x[n] for n in range(len(x))]

    found = fxsum.scaling(windowed, Spec(("n", 8))).macs
    assert str(found) == f"-{8 * 49 * 25:,} + 400·n, for n ≥ 49"


def test_a_stride_of_three():
    found = fxsum.scaling(nn.Conv1d(1, 6, 3, 3), Spec((1, 1, "n")))
    assert found.macs(n=4800) == 6 * 4800


def test_a_formula_knows_its_true_step():
    def blocky(self, x):
        return self.layer(x + nn.functional.max_pool1d(x, 8).repeat_interleave(8, -1))

    found = fxsum.scaling(Fn(blocky, layer=nn.Conv1d(1, 4, 1)), Spec((1, 1, "n"))).macs
    assert (found.steps, found(n=40)) == ((8,), 4 * 40)


@pytest.mark.parametrize(
    ("is_special", "size"),
    [(lambda n: n == 1, 1), (lambda n: n == 77, 77), (lambda n: n > 5e4, 10**5)],
)
def test_a_formula_refuses_a_size_that_takes_another_branch(is_special, size):
    model = Fn(lambda m, x: x if is_special(len(x)) else m.layer(x), layer=nn.Linear(8, 8))
    found = fxsum.scaling(model, Spec(("n", 8))).macs
    assert found(n=40_000) == 64 * 40_000
    with pytest.raises(FxsumError, match=f"n={size}"):
        found(n=size)


def test_a_path_for_aligned_sizes_is_no_polynomial_of_every_size():
    model = Fn(lambda m, x: m.layer(x) if len(x) % 16 else x, layer=nn.Linear(8, 8))
    assert "64·n" not in str(fxsum.scaling(model, Spec(("n", 8))))
