"""Small models to put before fxsum and the original tools alike."""

import io
from contextlib import redirect_stdout

import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    """The given members, and a `forward` of (self, *inputs)."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs, **keywords):
        return self.run(self, *inputs, **keywords)


def lenet():
    return Net(
        lambda m, x: m.fc(m.features(x).flatten(1)),
        features=nn.Sequential(
            nn.Conv2d(1, 6, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ),
        fc=nn.Sequential(nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)),
    )


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.shortcut = nn.Sequential()
        if stride != 1:
            self.shortcut.extend(
                [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
            )

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.shortcut(x))


def cifar_resnet18(width=64):
    stages, before = [], width
    for factor in (1, 2, 4, 8):
        after = width * factor
        stages.append(nn.Sequential(Block(before, after, min(factor, 2)), Block(after, after, 1)))
        before = after
    return Net(
        lambda m, x: m.linear(F.avg_pool2d(m.stages(F.relu(m.bn1(m.conv1(x)))), 4).flatten(1)),
        conv1=nn.Conv2d(3, width, 3, 1, 1, bias=False),
        bn1=nn.BatchNorm2d(width),
        stages=nn.Sequential(*stages),
        linear=nn.Linear(before, 10),
    )


def frozen():
    model = lenet()
    model.features.requires_grad_(False)
    return model


def two_inputs():
    return Net(
        lambda m, x, y: m.head(torch.cat([m.left(x), m.right(y)], 1)),
        left=nn.Linear(300, 50),
        right=nn.Sequential(nn.Linear(20, 10), nn.Tanh()),
        head=nn.Linear(60, 4),
    )


def _chain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def listed():
    return Net(
        lambda m, x: m.heads["b"](_chain(m.layers, x)),
        layers=nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)),
        heads=nn.ModuleDict({"b": nn.Linear(8, 3)}),
    )


def deep():
    model = nn.Linear(8, 8)
    for _ in range(5):
        model = Net(lambda m, x: m.act(m.inner(x)), inner=model, act=nn.ReLU())
    return model


def reused_activation():
    return Net(
        lambda m, x: m.act(m.b(m.act(m.a(x)))),
        a=nn.Linear(8, 16),
        act=nn.ReLU(),
        b=nn.Linear(16, 4),
    )


def reused_layer():
    return Net(lambda m, x: m.b(m.a(m.a(m.a(x)))), a=nn.Linear(8, 8), b=nn.Linear(8, 2))


def reused_block():
    return Net(
        lambda m, x: m.head(m.block(m.block(x))),
        block=Net(lambda m, x: m.act(m.fc(x)), fc=nn.Linear(8, 8), act=nn.ReLU()),
        head=nn.Linear(8, 2),
    )


def shared_between_parents():
    shared = nn.Linear(8, 8)
    return nn.Sequential(nn.Sequential(shared, nn.ReLU()), nn.Sequential(nn.Tanh(), shared))


def recurrent(kind=nn.GRU):
    return Net(
        lambda m, x: m.head(m.rnn(x)[0][:, -1]),
        rnn=kind(8, 16, batch_first=True),
        head=nn.Linear(16, 4),
    )


def _unrolled(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return m.head(state)


def cell():
    return Net(_unrolled, cell=nn.GRUCell(8, 16), head=nn.Linear(16, 4))


def tied():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False))
    model[2].weight = model[0].weight
    return model


def bare_parameter():
    return Net(
        lambda m, x: m.fc(x * m.scale), scale=nn.Parameter(torch.ones(8)), fc=nn.Linear(8, 4)
    )


def inner_parameter():
    return nn.Sequential(bare_parameter(), nn.ReLU())


def uncalled():
    return Net(
        lambda m, x: m.c(m.a(x)),
        a=nn.Linear(8, 8),
        b=nn.Linear(8, 5),
        c=nn.Linear(8, 2),
        d=nn.Sequential(nn.Linear(3, 3), nn.ReLU()),
    )


def attention():
    return Net(
        lambda m, x: m.head(m.attend(x, x, x)[0]),
        attend=nn.MultiheadAttention(8, 2, batch_first=True),
        head=nn.Linear(8, 4),
    )


def decoder():
    return nn.Sequential(
        nn.Conv1d(4, 8, 3, groups=2),
        nn.GroupNorm(2, 8),
        nn.PReLU(),
        nn.Upsample(scale_factor=2),
        nn.AvgPool1d(2),
        nn.Dropout(),
        nn.Flatten(),
        nn.LayerNorm(64),
    )


def two_outputs():
    split = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(8, 3), b=nn.Linear(8, 3))
    return Net(lambda m, x: m.act(sum(m.split(x))), split=split, act=nn.Sigmoid())


def single():
    return nn.Linear(8, 4)


def without_bias():
    """The one kind of model whose mult-adds torchinfo has right."""
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 64, 3, bias=False), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(64, 64, 3, groups=4, bias=False), nn.AdaptiveAvgPool2d(1)),
        nn.Flatten(),
        nn.Linear(64, 10, bias=False),
    )


def long_names():
    kind = type("ALayerWhoseNameIsLongEnoughToWidenTheTable", (nn.Linear,), {})
    return nn.Sequential(nn.Sequential(kind(8, 8)), nn.Identity())


# Each model's inputs, without the batch.
SHAPES = {
    lenet: [(1, 28, 28)],
    cifar_resnet18: [(3, 32, 32)],
    frozen: [(1, 28, 28)],
    two_inputs: [(300,), (20,)],
    listed: [(8,)],
    deep: [(8,)],
    reused_activation: [(8,)],
    reused_layer: [(8,)],
    reused_block: [(8,)],
    shared_between_parents: [(8,)],
    recurrent: [(5, 8)],
    cell: [(3, 8)],
    tied: [(8,)],
    bare_parameter: [(8,)],
    inner_parameter: [(8,)],
    uncalled: [(8,)],
    attention: [(5, 8)],
    decoder: [(4, 10)],
    two_outputs: [(8,)],
    single: [(8,)],
    without_bias: [(3, 32, 32)],
    long_names: [(8,)],
}


def printed(function, *args, **kwargs):
    """The lines that a call prints."""
    with redirect_stdout(io.StringIO()) as stream:
        function(*args, **kwargs)
    return stream.getvalue().splitlines()


def figure(lines, label):
    """The text after the colon in the line that starts with `label`."""
    (line,) = (line for line in lines if line.startswith(label))
    return line.rpartition(": ")[2]


def params_of(model):
    return sum(parameter.numel() for parameter in model.parameters())
