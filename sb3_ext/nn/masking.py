"""Action masks for any torch policy, which keeps its class and its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.core.errors import InputError
from sb3_ext.spaces.masks import ILLEGAL_LOGIT


def masked_logits(logits: th.Tensor, masks: th.Tensor) -> th.Tensor:
    """``spaces.masks.masked_logits`` for tensors. No gradient reaches a logit that a mask overrules."""
    if masks.shape[1] == logits.shape[1]:
        return th.where(masks, logits, ILLEGAL_LOGIT)
    free_or_one = th.where(masks[:, 0::2], logits, -ILLEGAL_LOGIT)
    return th.where(masks[:, 1::2], free_or_one, ILLEGAL_LOGIT)


def _cannot_mask(policy: BasePolicy) -> InputError:
    return InputError(
        f"{type(policy).__name__} cannot obey action masks, since its choices do not come from its action_net or q_net. "
        "Have one of them put out the logits or the values, or pass action_masks=False."
    )


@contextmanager
def masked(policy: BasePolicy, masks: np.ndarray | th.Tensor | None) -> Iterator[None]:
    """Within the block, ``policy`` samples and scores only legal actions. Its batches need one row for each of ``masks``."""
    if masks is None:
        yield
        return
    flags = th.as_tensor(masks, device=policy.device) != 0
    has_logits = hasattr(policy, "action_net")
    head = getattr(policy, "action_net" if has_logits else "q_net", None)
    if not isinstance(head, th.nn.Module):
        raise _cannot_mask(policy)
    has_run = False

    def overrule(_module: th.nn.Module, _inputs: object, outputs: th.Tensor) -> th.Tensor:
        nonlocal has_run
        has_run = True
        return masked_logits(outputs, flags) if has_logits else th.where(flags, outputs, -th.inf)

    with head.register_forward_hook(overrule):
        yield
    if not has_run:
        raise _cannot_mask(policy)
