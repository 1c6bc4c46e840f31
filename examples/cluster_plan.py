"""How to train a Llama of 8 billion parameters on 32 H100s. Needs transformers."""

import fxsum

SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
model, _, inputs = fxsum.build("transformers:llama", config=SIZES, seq=4096, train=True)
cluster = {"gpu": "h100", "gpus": 32, "global_batch": 256, "framework": "torchtitan"}
layouts = fxsum.plan(model, kwargs=inputs, **cluster, tokens="1T", price=2.5)
print(layouts)

best = layouts.ways[0].report
print(
    f"\nThe best computes for {best.estimate.causes.compute / best.estimate.seconds:.0%} of a step."
)
