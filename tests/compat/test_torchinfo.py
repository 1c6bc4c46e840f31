import inspect
import itertools
import re
import sys

import pytest
import torch
import torchinfo
import torchvision
from torch import nn

from fxsum import FxsumError
from fxsum.compat import torchinfo as compat
from fxsum.compat.torchinfo import ColumnSettings, RowSettings, Units, summary
from tests.cases import CASES
from tests.compat import models as m
from tests.compat.models import SHAPES, Net, params_of, printed

COLUMNS = [each.value for each in torchinfo.ColumnSettings]
BUT_MACS = [each for each in COLUMNS if each != "mult_adds"]
EVERY_ROW_SETTING = [
    [each.value for each in chosen]
    for size in range(len(RowSettings) + 1)
    for chosen in itertools.combinations(RowSettings, size)
]
# torchinfo counts these models' shared weights twice.
SOUND = [each for each in SHAPES if each not in (m.tied, m.shared_between_parents)]


def sizes(build):
    return [(2, *shape) for shape in SHAPES[build]]


def both(model, *args, **options):
    options = {"verbose": 0, **options}
    return summary(model, *args, **options), torchinfo.summary(model, *args, **options)


@pytest.fixture(autouse=True)
def units_by_their_letters(monkeypatch):
    """As on Python 3.10. From 3.11 on, torchinfo 1.8.0 prints "Units.MEGABYTES" for "M"."""
    monkeypatch.setattr(torchinfo.Units, "__format__", lambda unit, _: unit.value)


def lines(result, *left_out):
    return [line for line in str(result).split("\n") if not line.startswith(left_out)]


def cells(result):
    """The rows, split at the gaps between columns."""
    return [re.split(r"\s{5,}", line) for line in str(result).split("=\n")[2].split("\n")[:-1]]


@pytest.mark.parametrize("build", SOUND)
def test_the_text_is_the_originals_but_for_mult_adds(build):
    model = build()
    for number, settings in enumerate(EVERY_ROW_SETTING):
        if build is m.cifar_resnet18 and number % 5:
            continue
        options = {"row_settings": settings, "depth": number % 5, "verbose": 2 * (number % 3 == 0)}
        ours, theirs = both(
            model, sizes(build), col_names=BUT_MACS, col_width=number + 9, **options
        )
        assert lines(ours, "Total mult") == lines(theirs, "Total mult")


@pytest.mark.parametrize("build", SOUND)
@pytest.mark.parametrize("options", [{}, {"col_names": ["kernel_size", "trainable"], "verbose": 2}])
def test_with_no_input_the_text_is_the_originals(build, options):
    ours, theirs = both(build(), **options)
    assert str(ours) == str(theirs)
    assert (ours.input_size, ours.total_input, ours.total_mult_adds) == ([], None, 0)


@pytest.mark.parametrize("depth", range(4))
@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[::-1], *([each] for each in COLUMNS)])
def test_every_column_is_the_originals_where_its_mult_adds_are_right(columns, depth):
    ours, theirs = both(m.without_bias(), (4, 3, 32, 32), col_names=columns, depth=depth)
    assert str(ours) == str(theirs)


@pytest.mark.parametrize("build", SOUND)
def test_the_results_attributes_are_the_originals(build):
    ours, theirs = both(build(), sizes(build))
    for name in ("input_size", "total_params", "trainable_params", "total_output_bytes"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.total_param_bytes == 4 * params_of(build())
    assert ours.total_input == 4 * sum(torch.Size(each).numel() for each in sizes(build))
    names = """class_name var_name depth module layer_id input_size output_size kernel_size
        num_params trainable_params param_bytes trainable is_recursive executed inner_layers
        contains_lazy_param""".split()
    for a, b in zip(ours.summary_list, theirs.summary_list, strict=True):
        assert [getattr(a, name) for name in names] == [getattr(b, name) for name in names]
        assert (repr(a), repr(a.parent_info)) == (repr(b), repr(b.parent_info))
        assert repr(a.children) == repr(b.children)
        assert a.num_params_to_str(True) == b.num_params_to_str(True)
        assert a.params_percent(10**6, True, 1) == b.params_percent(10**6, True, 1)


@pytest.mark.filterwarnings("ignore:This summary is not exact")
def test_rows_say_whether_they_hold_a_lazy_weight():
    for result in both(nn.Sequential(nn.Sequential(nn.LazyLinear(2)), nn.Linear(2, 2))):
        assert [row.contains_lazy_param for row in result.summary_list] == [True] * 3 + [False]


def test_a_dtype_may_be_the_name_of_a_tensor_type():
    ours, theirs = both(nn.Embedding(9, 4), (2, 3), dtypes=["torch.IntTensor"])
    assert (ours.total_input, ours.total_params) == (24, theirs.total_params)


def test_a_tensor_in_place_of_a_size_is_refused_without_its_values():
    with pytest.raises(TypeError, match=r"^The Tensor is not a shape"):
        summary(nn.Linear(3, 4), torch.rand(2, 3))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_a_real_model_prints_as_in_the_original(name):
    ours, theirs = both(torchvision.models.get_model(name), (1, 3, 64, 64), col_names=BUT_MACS)
    assert lines(ours, "Total mult") == lines(theirs, "Total mult")


def test_the_mult_adds_of_a_vision_transformer_are_the_published_ones():
    with torch.device("meta"):
        model = torchvision.models.vit_b_16()
    result = summary(model, (1, 3, 224, 224), verbose=0)
    assert re.search(r"Total mult-adds \(.*G.*\): 17.56\n", str(result))
    assert result.total_params == 86_567_656


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore:This summary is not exact")
def test_the_totals_are_right_and_the_columns_add_up_to_them(case):
    model, args, kwargs = case.build()
    options = {"col_names": ["num_params", "mult_adds"], "row_settings": ["ascii_only"]}
    result = summary(model, input_data=args, verbose=0, **options, **kwargs)
    assert (result.total_params, result.trainable_params) == (case.params, case.trainable)
    assert case.macs in (None, result.total_mult_adds)
    for result.formatting.max_depth in (0, 1, 9):
        figures = [
            [int(re.sub(r"\D", "", each) or 0) for each in row[-2:]] for row in cells(result)
        ]
        params, macs = map(sum, zip(*figures, strict=True))
        assert macs == result.total_mult_adds
        assert params == case.params or "tied" in case.name


def test_a_tied_weight_shows_in_both_rows_and_counts_once():
    ours, theirs = both(m.tied(), (2, 8))
    assert cells(ours) == cells(theirs)
    assert (ours.total_params, ours.total_param_bytes) == (64, 256)


def test_a_module_with_two_parents_stands_under_the_one_that_called_it():
    rows = summary(m.shared_between_parents(), (2, 8), verbose=0).summary_list
    calls = [(row.parent_info.var_name, row.var_name, row.is_recursive) for row in rows[1:]]
    assert [each for each in calls if each[0] != "Sequential"] == [
        ("0", "0", False),
        ("0", "1", False),
        ("1", "0", False),
        ("1", "1", True),
    ]


def test_lists_that_take_turns_are_numbered_in_order_and_keep_their_figures():
    def run(m, x):
        for layer, norm in zip(m.layers, m.norms, strict=True):
            x = norm(layer(x))
        return x

    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    model = Net(run, layers=layers, norms=nn.ModuleList(nn.LayerNorm(8) for _ in range(2)))
    result = summary(model, (2, 8), depth=1, col_names=["num_params", "mult_adds"], verbose=0)
    assert cells(result)[1:] == [
        ["├─ModuleList: 1-1", "144", "128"],
        ["├─ModuleList: 1-2", "32", "--"],
        ["├─ModuleList: 1-3", "(recursive)", "128"],
        ["├─ModuleList: 1-4", "(recursive)", "--"],
    ]


def test_a_scripted_modules_children_are_listed():
    model, args, _ = CASES["scripted_child"].build()
    ours, theirs = both(model, input_data=args)
    # The original puts the root's row after the scripted module's.
    assert sorted(row[0] for row in cells(ours)) == sorted(row[0] for row in cells(theirs))


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_size": [2, 5, 8]},
        {"input_size": [[2, 5, 8]]},
        {"input_size": torch.Size([2, 5, 8])},
        {"input_size": (5, 8), "batch_dim": 0},
        {"input_size": (5, 8), "batch_dim": 1},
        {"input_size": (2, 5, 8), "dtypes": [torch.float], "mode": "train"},
        {"input_data": torch.ones(3, 5, 8)},
        {"input_data": torch.ones(3, 5, 8), "batch_dim": 0},
        {"input_data": [torch.ones(3, 5, 8)], "device": "cpu"},
        {"input_data": {"x": torch.ones(3, 5, 8)}},
    ],
)
def test_each_way_to_give_an_input(inputs):
    ours, theirs = both(m.recurrent(nn.LSTM), col_names=BUT_MACS, **inputs)
    assert lines(ours, "Total mult") == lines(theirs, "Total mult")
    assert ours.input_size == theirs.input_size


def test_the_mode_and_the_keywords_reach_forward():
    model = Net(lambda m, x, times: x.repeat(times + m.training, 1))
    for mode, rows in [(None, 3), ("eval", 3), (compat.Mode.TRAIN, 4)]:
        result = summary(model, (1, 8), mode=mode, verbose=0, times=3)
        assert result.summary_list[0].output_size == [rows, 8]


def test_nested_outputs_show_the_tensor_that_the_original_picks():
    steps = [lambda m, x: [[x[:1], x], x], lambda m, x: (None, x[1]), lambda m, x: x[1].sum()]
    ours, theirs = both(nn.Sequential(*map(Net, steps)), (2, 8), col_names=BUT_MACS)
    assert str(ours) == str(theirs)


@pytest.mark.parametrize("last", [lambda x: x[:1], lambda x: (x[:1], x), lambda x: None])
def test_a_dict_shows_its_last_value(last):
    ours, theirs = both(Net(lambda m, x: {"first": x, "last": last(x)}), (2, 8))
    assert str(ours) == str(theirs)


def test_the_cache_never_gives_another_models_answer():
    for width in (4, 5):
        result = summary(nn.Linear(8, width), (1, 8), cache_forward_pass=True, verbose=0)
        assert result.total_params == 9 * width


def test_it_prints_unless_told_not_to_or_at_a_prompt(monkeypatch):
    model = m.single()
    assert printed(summary, model) == printed(torchinfo.summary, model) != []
    assert printed(summary, model, verbose=0) == []
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert printed(summary, model) == []


@pytest.mark.parametrize("units", [Units(each.value) for each in torchinfo.Units])
def test_the_units_are_the_originals(units):
    ours, theirs = both(m.without_bias(), (4, 3, 32, 32))
    their_units = torchinfo.Units(units.value)
    ours.formatting.params_units = ours.formatting.macs_units = units
    theirs.formatting.params_units = theirs.formatting.macs_units = their_units
    assert str(ours) == str(theirs)
    for number in (0, 5, 10**9 - 1, 10**9, 1234 * 10**12):
        assert ours.to_readable(number, units) == theirs.to_readable(number, their_units)
        assert ours.to_megabytes(number) == theirs.to_megabytes(number)
        assert ours.float_to_megabytes(number) == theirs.float_to_megabytes(number)


def test_the_names_and_defaults_are_the_originals():
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert defaults(summary) == defaults(torchinfo.summary)
    assert sorted(compat.__all__) == sorted(torchinfo.__all__)
    for name in ("Mode", "RowSettings", "ColumnSettings", "Units", "Verbosity"):
        ours, theirs = (getattr(it, name).__members__.items() for it in (compat, torchinfo))
        assert theirs <= ours


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (RuntimeError, {"input_data": torch.ones(1, 8)}),
        (RuntimeError, {"input_size": (1, 9)}),
        (RuntimeError, {"input_size": None, "input_data": "text"}),
        (RuntimeError, {"input_size": None, "input_data": []}),
        (RuntimeError, {"device": "gpu"}),
        (RuntimeError, {"dtypes": [torch.long]}),
        (RuntimeError, {"dtypes": []}),
        (RuntimeError, {"no_such_keyword": 1}),
        (ValueError, {"input_size": None, "col_names": ["output_size"]}),
        (ValueError, {"input_size": (-1, 8)}),
        (ValueError, {"input_size": (0, 8)}),
        (ValueError, {"input_size": ()}),
        (ValueError, {"col_names": ["flops"]}),
        (ValueError, {"row_settings": ["names"]}),
        (ValueError, {"col_width": 0}),
        (ValueError, {"verbose": 4}),
        (ValueError, {"mode": "test"}),
        (ValueError, {"dtypes": ["real"]}),
        (TypeError, {"input_size": 8}),
        (TypeError, {"input_size": (None, 8)}),
        (TypeError, {"input_size": torch.ones(1, 8)}),
        (TypeError, {"dtypes": torch.float}),
        (IndexError, {"batch_dim": 5}),
        (AttributeError, {"model": 3}),
    ],
)
def test_errors_are_of_the_originals_kind(kind, arguments):
    arguments = {"model": m.single(), "input_size": (1, 8)} | arguments
    with pytest.raises(kind) as caught:
        summary(**arguments)
    assert isinstance(caught.value, FxsumError)
    with pytest.raises(kind):
        torchinfo.summary(**arguments)


def test_what_torchinfos_own_tests_import():
    from fxsum.compat.torchinfo.formatting import HEADER_TITLES
    from fxsum.compat.torchinfo.torchinfo import clear_cached_forward_pass

    clear_cached_forward_pass()
    assert HEADER_TITLES.items() >= torchinfo.formatting.HEADER_TITLES.items()


@pytest.mark.parametrize(
    "wrap",
    [lambda y: y.detach().numpy(), lambda y: [[[[[[[[y]]]]]]]], lambda y: {"a": [{"b": y}]}],
    ids=["numpy", "deep", "dicts"],
)
def test_the_shape_of_an_unusual_result(wrap):
    model = m.Net(lambda self, x: wrap(self.layer(x)), layer=nn.Linear(4, 3))
    ours, theirs = (tool(model, (2, 4), verbose=0) for tool in (summary, torchinfo.summary))
    assert ours.summary_list[0].output_size == theirs.summary_list[0].output_size == [2, 3]


def test_what_torchinfo_has_added_since_its_last_release():
    model = nn.Sequential(nn.Conv2d(16, 32, 3, groups=4), nn.ReLU())
    result = summary(model, (1, 16, 8, 8), col_names=[ColumnSettings.GROUPS], verbose=0)
    result.formatting.params_units = Units.KILOBYTES
    lines = [line.split() for line in str(result).splitlines()]
    assert [line[-1] for line in (lines[1], *lines[3:6])] == ["Groups", "--", "4", "--"]
    assert "Total params (K): 1.18" in str(result)  # 32 * 4 * 9 + 32


@pytest.mark.parametrize("scalar", [[], ()])
def test_an_empty_shape_among_the_inputs_is_a_scalar(scalar):
    class Timed(nn.Linear):
        def forward(self, x, step):
            assert step.dim() == 0
            return super().forward(x) * step

    dtypes = [torch.FloatTensor, torch.Tensor]
    result = summary(Timed(8, 4), [[2, 8], scalar], dtypes=dtypes, verbose=0)
    assert result.total_input == 4 * (2 * 8 + 1)


@pytest.mark.parametrize("is_training", [False, True])
def test_the_mode_same_is_the_models_own(is_training):
    class Auxiliary(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training else x

    result = summary(Auxiliary(8, 4).train(is_training), (1, 8), mode="same", verbose=0)
    assert result.total_mult_adds == 32 * is_training
