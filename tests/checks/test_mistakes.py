"""Each slip gets its note, on the user's line, and the code that only looks like it gets none."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from fxsum import Spec
from tests.reference import Fn

LABELS = torch.zeros(8, dtype=torch.long)
ROWS, SEQUENCES, IMAGES = (8, 16), (8, 5, 16), (8, 3, 8, 8)


def net(step, width=16, **parts):
    return Fn(step, a=nn.Linear(16, width), **parts)


def encoder(**options):
    return nn.TransformerEncoderLayer(16, 2, 32, **options)


def attend(x, **options):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], **options)


def forgets_to_assign(self, x):
    x = self.a(x)
    F.relu(x)
    return x


def overwrites(self, x):
    y = self.a(x).relu().view(8, 4, 4)
    y = self.b(x)
    return y


def samples_in_training(self, x):
    mean, spread = self.a(x), self.b(x)
    if self.training:
        return mean + spread * torch.randn_like(spread)
    return mean


def keeps(self, x):
    self.seen = self.a(x)
    return self.b(x)


def logs(self, x):
    print(self.a(x).mean().item())
    return self.b(x)


def fills(self, x):
    out = torch.zeros(8, 32)
    out[:, :16] = self.a(x)
    out[:, 16:].copy_(self.b(x))
    return out


def updates(self, x):
    self.norm.running_mean.lerp_(self.a(x).mean(0).detach(), 0.1)
    return self.norm(x)


def loops(self, x):
    for _ in range(3):
        out, x = self.b(x), self.a(x).tanh()
    return out


def forces(self, x):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(self.a(x).tanh(), x, torch.ones(8, 16))[0]


def builds_once(self, x):
    if not hasattr(self, "head"):
        self.head = nn.Linear(16, 4)
    return self.head(self.a(x))


def builds_each_time(self, x):
    self.head = nn.Linear(16, 4)
    return self.head(self.a(x))


def warns_itself(self, x):
    warnings.warn("my own", stacklevel=1)
    return self.a(x)


def ignores(self, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return F.softmax(self.a(x))


def distances(self, x):
    z = self.a(x)
    return (z.square().sum(1, keepdim=True) + x.square().sum(1) - 2 * z @ x.T).exp().mean()


def patches(self, x):
    tokens = self.conv(x).flatten(2).transpose(1, 2)
    return self.e(torch.cat([self.first.expand(len(x), -1, -1), tokens], 1))[:, 0]


def vit(**options):
    first = nn.Parameter(torch.zeros(1, 1, 16))
    return Fn(patches, conv=nn.Conv2d(3, 16, 4, 4), first=first, e=encoder(**options))


def last_states(**options):
    return Fn(options.pop("step"), r=nn.GRU(16, 8, **options), b=nn.Linear(16, 3))


class MonteCarlo(nn.Dropout):
    def train(self, mode=True):
        return super().train(True)


BOTH_WAYS = {"batch_first": True, "bidirectional": True}
SLIPS = {
    "broadcast": [
        (net(lambda s, x: (s.a(x) - x[:, 0]).abs().mean(), 1), ROWS),
        (net(lambda s, x: (s.a(x) - LABELS.float()).square().mean(), 1), ROWS),
        (net(lambda s, x: -(x[:, 0] * s.a(x)).sum(), 1), ROWS),
        (net(lambda s, x: F.smooth_l1_loss(x[:, 0], s.a(x)), 1), ROWS),
        (net(lambda s, x: F.mse_loss(s.a(x), x[:, 0] + s.a(x).detach()), 1), ROWS),
    ],
    "double-softmax": [
        (net(lambda s, x: F.cross_entropy(s.a(x).softmax(-1).float().view(8, -1), LABELS)), ROWS),
        (net(lambda s, x: F.binary_cross_entropy_with_logits(s.a(x).sigmoid_(), x)), ROWS),
        (net(lambda s, x: F.nll_loss(s.a(x).softmax(1).log_softmax(1), LABELS)), ROWS),
    ],
    "dropout-in-eval": [
        (net(lambda s, x: F.dropout(s.a(x), 0.1, inplace=True)), ROWS),
        (Fn(lambda x: F.dropout2d(x)), IMAGES),
        (net(lambda s, x: nn.Dropout()(s.a(x))), ROWS),
        (net(lambda s, x: attend(s.a(x), dropout_p=0.1)), SEQUENCES),
    ],
    "mixes-batch": [
        (net(lambda s, x: s.a(x).softmax(0)), ROWS),
        (net(lambda s, x: s.a(x - x.mean(0))), ROWS),
        (net(lambda s, x: s.a(x.view(16, 8).T)), ROWS),
        (Fn(lambda s, x: F.cross_entropy(s.e(x).mean(1), LABELS), e=encoder()), SEQUENCES),
        (Fn(lambda s, x: s.m(x, x, x)[0][:, 0], m=nn.MultiheadAttention(16, 2)), SEQUENCES),
        (Fn(lambda s, x: s.r(x)[0][:, -1], r=nn.LSTM(16, 4)), SEQUENCES),
        (Fn(lambda s, x: s.r(x.view(5, 8, 16))[0][-1], r=nn.LSTM(16, 4)), SEQUENCES),
        (Fn(lambda s, x: s.e(x.view(5, 8, 16)).mean(0), e=encoder()), SEQUENCES),
        (Fn(lambda s, x: s.e(s.t(x)).mean(1), t=nn.Embedding(9, 16), e=encoder()), (8, 5)),
        (last_states(step=lambda s, x: s.b(s.r(x)[1].reshape(8, -1)), **BOTH_WAYS), SEQUENCES),
        (vit(), IMAGES),
        (Fn(lambda s, x: s.b(x.view(-1, 128)), b=nn.Linear(128, 3)), IMAGES),
        (Fn(lambda s, x: s.b(x.view(-1, 384)), b=nn.Linear(384, 3)), IMAGES),
        (net(lambda s, x: F.normalize(s.a(x), dim=0)), ROWS),
    ],
    "discarded": [(net(forgets_to_assign), ROWS), (net(overwrites, b=nn.Linear(16, 4)), ROWS)],
    "warning": [(net(lambda s, x: F.softmax(s.a(x))), ROWS)],
    "unregistered": [
        (net(builds_each_time), ROWS),
        (Fn(lambda s, x: s.layers[0](x), layers=[nn.Linear(16, 4)]), ROWS),
    ],
    "out-of-range": [
        (net(lambda s, x: F.cross_entropy(s.a(x), LABELS - 1)), ROWS),
        (net(lambda s, x: F.nll_loss(s.a(x).log_softmax(1), LABELS + 16)), ROWS),
    ],
}
B = {"b": nn.Linear(16, 16)}
SOUND = {
    "squeezed": (net(lambda s, x: (s.a(x).squeeze(-1) - x[:, 0]).square().mean(), 1), ROWS),
    "ranking": (net(lambda s, x: (s.a(x)[:, 0][:, None] - x[:, 0]).relu().mean()), ROWS),
    "frequencies": (net(lambda s, x: (s.a(x) * torch.arange(8)).sin().mean(), 1), ROWS),
    "two towers": (net(lambda s, x, y: (s.a(x) @ y.T).log_softmax(0)), ROWS, ROWS),
    "distances": (net(distances), ROWS),
    "log-softmax": (net(lambda s, x: F.cross_entropy(s.a(x).log_softmax(1), LABELS)), ROWS),
    "soft targets": (net(lambda s, x: F.cross_entropy(s.a(x), x.softmax(1))), ROWS),
    "ignored": (net(lambda s, x: F.cross_entropy(s.a(x), LABELS + 255, ignore_index=255)), ROWS),
    "follows the mode": (net(lambda s, x: F.dropout(s.a(x), 0.1, s.training)), ROWS),
    "Monte Carlo": (nn.Sequential(MonteCarlo()), ROWS),
    "sequence first": (Fn(lambda s, x: s.e(x).mean(0), e=encoder()), SEQUENCES),
    "sequence first, whole": (encoder(), SEQUENCES),
    "sequence first, square": (Fn(lambda s, x: s.e(x).mean(0), e=encoder()), (8, 8, 16)),
    "sequence first, one": (encoder(), (8, 1, 16)),
    "tagger": (Fn(lambda s, x: s.r(x)[0].sum(-1), r=nn.LSTM(16, 4)), SEQUENCES),
    "one sequence": (encoder(), ROWS),
    "one recurrence": (nn.LSTM(16, 4), ROWS),
    "one image": (nn.Conv2d(3, 3, 3), (3, 8, 8)),
    "a graph": (net(lambda s, x: torch.ones(8, 8) @ s.a(x)), ROWS),
    "a set": (net(lambda s, x: (s.a(x).softmax(0) * x).sum(0)), (16, 16)),
    "contrastive": (net(lambda s, x: (s.a(x).mean(1) @ x.mean(1).T).softmax(0)), SEQUENCES),
    "both directions": (
        last_states(step=lambda s, x: s.b(s.r(x)[1].transpose(0, 1).reshape(8, -1)), **BOTH_WAYS),
        SEQUENCES,
    ),
    "vit": (vit(batch_first=True), IMAGES),
    "weights unused": (Fn(lambda s, x: s.m(x, x, x)[0], m=nn.MultiheadAttention(16, 2)), SEQUENCES),
    "keeps": (net(keeps, **B), ROWS),
    "another branch": (net(samples_in_training, **B), ROWS),
    "a list of scalars": (net(lambda s, x: s.a(x) * torch.tensor([x.max()])), ROWS),
    "logs": (net(logs, **B), ROWS),
    "fills": (net(fills, **B), ROWS),
    "loops": (net(loops, **B), ROWS),
    "updates": (net(updates, norm=nn.BatchNorm1d(16)), ROWS),
    "builds once": (net(builds_once), ROWS),
    "lazy": (nn.LazyLinear(4), ROWS),
    "its own warning": (net(warns_itself), ROWS),
    "a warning that it ignores": (net(ignores), ROWS),
}


def mistakes(*given, **options):
    return [note for note in fxsum.analyze(*given, **options).notes if note.source]


@pytest.mark.parametrize(
    ("code", "case"), [(code, case) for code, cases in SLIPS.items() for case in cases]
)
def test_a_slip(code, case):
    notes = [note for note in mistakes(*case) if note.code != "warning" or code == "warning"]
    assert {note.code for note in notes} == {code}
    assert notes[0].source.startswith("test_mistakes.py:")


@pytest.mark.parametrize("name", SOUND)
def test_sound_code(name):
    assert not mistakes(*SOUND[name])


@pytest.mark.parametrize("name", SOUND)
def test_sound_code_in_training(name):
    assert not mistakes(*SOUND[name], mode="train")


def test_a_dropped_result_in_training():
    assert [note.code for note in mistakes(net(forgets_to_assign), ROWS, mode="train")] == [
        "discarded"
    ]


def test_an_energy_is_used_by_its_gradient():
    assert not mistakes(net(forces), ROWS)


def test_batch_norm_may_be_written_out():
    model = net(lambda s, x: s.a((x - x.mean(0)) / x.std(0)))
    assert not mistakes(model, ROWS, mode="train")


def test_the_line_is_that_of_the_slip():
    (note,) = mistakes(net(forgets_to_assign), ROWS)
    assert note.source == f"test_mistakes.py:{forgets_to_assign.__code__.co_firstlineno + 2}"


def test_a_wrong_view_is_named():
    model = last_states(step=lambda s, x: s.b(s.r(x)[1].reshape(8, -1)), **BOTH_WAYS)
    assert "reshape from 2×8×8 to 8×16" in mistakes(model, SEQUENCES)[0].message


def test_a_loss_that_is_given_is_checked():
    model = nn.Sequential(nn.Linear(16, 4), nn.Softmax(1))
    (note,) = fxsum.analyze(
        model, ROWS, mode="train", loss=lambda y: F.cross_entropy(y, LABELS)
    ).notes
    assert (note.code, note.place) == ("double-softmax", "1")


def test_invented_labels_are_not_judged():
    model = net(lambda s, x, labels: F.cross_entropy(s.a(x), labels), 1)
    assert not mistakes(model, ROWS, Spec((8,), "long"))
    assert mistakes(model, ROWS, Spec((8,), "long", fill=1))


def test_a_warning_comes_every_time_and_is_still_the_users(recwarn):
    model = Fn(lambda x: torch.meshgrid(x[0], x[1]))
    assert mistakes(model, ROWS) == mistakes(model, ROWS) != []
    assert not recwarn and not torch.is_warn_always_enabled()


def test_a_warning_that_python_has_shown_once():
    model = Fn(lambda s, x: s.softmax(x), softmax=nn.Softmax())
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        model(torch.ones(ROWS))
        assert [note.message for note in mistakes(model, ROWS)] == [
            f"torch warns: {shown[0].message}"
        ]


def test_a_note_survives_saving(tmp_path):
    report = fxsum.analyze(net(forgets_to_assign), ROWS)
    report.save(tmp_path / "report.json")
    assert fxsum.load(tmp_path / "report.json").notes == report.notes
    assert report.notes[0].source in str(report)
