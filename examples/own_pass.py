"""An fx pass of your own: cut a model into stages of about equal work, as for a pipeline."""

from torch import fx, nn
from torch.fx.passes.split_module import split_module

import fxsum

STAGES = 3

with fxsum.empty_weights():
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 12), nn.Linear(1024, 32_000))

traced = fxsum.trace(model, (8, 512, 1024))
total = sum(node.meta["fxsum"].flops for node in traced.graph.nodes)

stage_of: dict[fx.Node, int] = {}
flops, params = [0] * STAGES, [0] * STAGES
for node in traced.graph.nodes:
    record = node.meta["fxsum"]
    stage = stage_of[node] = min(STAGES * sum(flops) // total, STAGES - 1)
    flops[stage] += record.flops
    params[stage] += record.params

pipeline = split_module(traced, traced, stage_of.__getitem__)
for stage in range(STAGES):
    nodes = len(pipeline.get_submodule(f"submod_{stage}").graph.nodes)
    share = flops[stage] / total
    print(f"stage {stage}: {share:.0%} of the FLOPs, {params[stage]:,} parameters, {nodes} nodes")
