from torch import nn

import fxsum
from fxsum.dag.blocks import Blocks
from fxsum.report import measurements_of
from tests.views.models import Block, Stack


class Rewired(Block):
    """The operations of a `Block`, with the residual taken after the norm."""

    def forward(self, x):
        x = self.norm(x)
        return x + self.down(nn.functional.gelu(self.up(x)))


def test_a_design_ignores_sizes_but_not_wiring():
    model = Stack([Block(8, 16), Block(8, 16), Block(8, 32), Rewired(8, 16)])
    measurements = measurements_of(fxsum.analyze(model, (2, 4)))
    blocks, calls = Blocks(measurements), measurements.calls
    numbers = [[call.module for call in calls].index(f"blocks.{at}") for at in range(4)]
    first, same, wider, rewired = map(blocks.repeated.get, numbers)
    assert first == same == wider is not None
    assert rewired is None
    first, same, wider = (
        blocks.sizes(range(calls[n].start, calls[n].stop), calls[n].module) for n in numbers[:3]
    )
    assert first == same != wider
