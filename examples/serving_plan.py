"""How many requests to Llama 2 7B can one card serve, and at what cost? Needs transformers."""

import fxsum

model = fxsum.build("transformers:llama", infer_inputs=False).model
for quantize, cache_dtype in (None, None), ("fp8", "fp8"):
    served = fxsum.serving(
        model,
        gpu="l40s",
        seq=1024,
        generate=256,
        quantize=quantize,
        cache_dtype=cache_dtype,
        price=1,
    )
    load = served.at(int(served.max_concurrency))
    print(
        f"{quantize or 'bf16'}: {load.concurrency} requests at once, a TPOT of "
        f"{1000 * load.tpot_seconds:.0f} ms, {load.cost_per_million_tokens:.2f} a million tokens"
    )
print(served.command)
