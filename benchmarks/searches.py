"""Times `fit` and `largest` on Llama 3.1 70B, and `plan` on 405B, in plain training reports.

Usage: python -m benchmarks.searches
"""

import time

import torch

import fxsum

LLAMA_70B = {
    "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
    "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256,
    "max_position_embeddings": 131072, "dtype": "bfloat16",
}  # fmt: skip
LLAMA_405B = LLAMA_70B | {
    "hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126,
    "num_attention_heads": 128,
}  # fmt: skip
STEP = {"mode": "train", "optimizer": "adamw"}


def timed(work, times=1):
    """Return the least CPU time of some calls, and the result."""
    seconds = []
    for _ in range(times):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return min(seconds), result


def call(batch, seq=4096):
    ids = fxsum.Spec((batch, seq), torch.long)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def main():
    model = fxsum.build("transformers:llama", config=LLAMA_70B, infer_inputs=False).model
    plain, _ = timed(lambda: fxsum.analyze(model, kwargs=call(8), **STEP), times=3)
    print(f"A plain training report takes {plain:.2f} s.")
    seconds, fit = timed(lambda: fxsum.fit(model, kwargs=call(8), **STEP, gpu="h100"))
    print(f"fit takes {seconds / plain:.1f} reports.\n{fit}")
    sizes = fxsum.scaling(model, kwargs=call("batch"), **STEP)
    seconds, batch = timed(lambda: sizes.largest("batch", memory="4TiB"))
    print(f"largest takes {seconds / plain:.1f} reports, and gives {batch}.")

    model = fxsum.build("transformers:llama", config=LLAMA_405B, infer_inputs=False).model
    plain, _ = timed(lambda: fxsum.analyze(model, kwargs=call(1, 8192), **STEP), times=2)
    cluster = {"gpu": "h100", "gpus": 8192, "global_batch": 2048, "framework": "megatron"}
    seconds, layouts = timed(lambda: fxsum.plan(model, kwargs=call(1, 8192), **cluster))
    print(f"plan takes {seconds / plain:.1f} reports of 405B, each {plain:.2f} s.\n{layouts}")


if __name__ == "__main__":
    main()
