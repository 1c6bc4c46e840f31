"""Rebuild tests/zoo.json with PyTorch's own FLOP counter and none of fxsum's code.

python -m benchmarks.zoo_answers                 # print the answers for every model
python -m benchmarks.zoo_answers bert gpt2       # or for some
python -m benchmarks.zoo_answers --write bert    # put them in the file, keeping the others
"""

import argparse
import json
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import zoo
from tests.reference import real_run

ANSWERS = Path(zoo.__file__).with_suffix(".json")
MOST_REAL_PARAMS = 500_000_000  # 2 GB in float32; a larger model stays on the meta device
# Their weights decide how many boxes are kept, or how many tokens a full expert drops.
DEPENDS_ON_VALUES = {"faster_rcnn", "retinanet", "switch"}


def meta_run(model, args, kwargs):
    """The MACs and the result of a call in which no weight or activation has storage."""
    if hasattr(model, "set_experts_implementation"):
        # The other implementations read the router's choices, or use a product that the counter
        # takes as free. This one is a `bmm` with one matrix for each token and chosen expert.
        model.set_experts_implementation("batched_mm")
    # transformers reads the mask's values. The zoo's masks are all ones, which is the default.
    kwargs = {name: value for name, value in kwargs.items() if name != "attention_mask"}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    return real_run(model, *args, **kwargs)


def answer_for(name):
    """One entry of the file. `output` is the shape of the first tensor that the model returns."""
    model, args, kwargs = zoo.build(name)
    params = sum(parameter.numel() for parameter in model.parameters())
    if name in DEPENDS_ON_VALUES:
        method = "depends on the weights' values"
        return {"params": params, "macs": None, "output": None, "method": method}
    if params > MOST_REAL_PARAMS:
        method = "meta run"
        macs, result = meta_run(model, args, kwargs)
    else:
        method = "real CPU run"
        model, args, kwargs = zoo.build(name, device="cpu")
        # With trainable weights, the counter's autograd hooks fail on Mamba under no_grad.
        model.requires_grad_(False)
        macs, result = real_run(model, *args, **kwargs)
    output = next(leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf))
    return {"params": params, "macs": macs, "output": list(output.shape), "method": method}


def line_of(name, answer):
    return f" {json.dumps(name)}: {json.dumps(answer)}"


def write(new_answers):
    """Rewrite the file in the zoo's order, one model to a line so that a diff names the model."""
    answers = json.loads(ANSWERS.read_text()) if ANSWERS.exists() else {}
    answers |= new_answers
    lines = [line_of(name, answers[name]) for name in zoo.ZOO if name in answers]
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="models of tests/zoo.py (default: all)")
    parser.add_argument("--write", action="store_true", help="rewrite tests/zoo.json")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in zoo.ZOO]:
        parser.error(f"no model named {', '.join(unknown)}. The zoo has {', '.join(zoo.ZOO)}.")

    answers = {}
    for name in options.names or zoo.ZOO:
        answers[name] = answer_for(name)
        print(line_of(name, answers[name]), flush=True)
    if options.write:
        write(answers)


if __name__ == "__main__":
    main()
