"""`Conditions`: how one run of a model is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from fxsum.fake.history import Call
from fxsum.plans.plan import Plan
from fxsum.what_if.parallel.plans import Pair


@dataclass(frozen=True)
class Conditions:
    """How a run is made. All after the third are corrections that earlier runs suggested."""

    plan: Plan
    macs_of: Callable[[Call], int]
    checks_large_indices: bool = False  # slower, for a search that must not pass a table's end
    input_dtypes: Mapping[int, torch.dtype] = field(default_factory=dict)
    arrays_as_tensors: bool = False
    needs_autograd: bool = False  # in an inference call, as for forces from an energy
    needs_stand_ins: bool = False
    pretends_gpu: bool = True  # unless the model runs only on the CPU's side of its branches
    needs_true_views: bool = False  # as autograd is turned on in the middle of an inference call
    is_unfused: bool = False  # attention and recurrent layers are written out
    hooks_saved_tensors: bool = True  # which torch.func forbids
    warms_up: bool = False  # a first call builds some of the model, and is not recorded
    is_under_way: bool = False  # the function steps by itself, so a first call makes its state
    follows_a_step: bool = False  # an unrecorded step first leaves what the model keeps
    # Under accumulation an unrecorded step first makes the gradients, as blank ones will not do.
    makes_gradients: bool = False
    seed: int | None = None  # for the model's own random generators
    probes: bool = False  # drawn values are `Probe`s, and the run ends if one is used
    pairs: Sequence[Pair] | None = None  # of layers to split, where the model's plan has none
    has_other_values: bool = False  # than ones, in the integer inputs that state none
    masks_cover_context: bool = True  # a state-space model's cover only the new tokens

    @property
    def is_training(self) -> bool:
        return self.plan.is_training

    def carried_over(self, plan: Plan, macs_of: Callable[[Call], int]) -> Conditions:
        """Return the corrections that hold for the same model under another plan or size."""
        return replace(self, plan=plan, macs_of=macs_of, pairs=None, masks_cover_context=True)
