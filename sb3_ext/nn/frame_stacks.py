"""A faster memory layout for learning from stacked frames on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_ext.nn.support import has_global_hooks, why_not_modules

# oneDNN has a special kernel for images of up to three channels. It pads more to a whole block, unless channels are last.
_MOST_UNPADDED_CHANNELS = 3
_PLAIN_MODULES = frozenset({nn.Sequential, nn.Conv2d, nn.ReLU, nn.Flatten})


def _hides_layout(cnn: nn.Module | None) -> bool:
    """Whether no user code sees the activations inside ``cnn``. It might call ``view``, which needs the usual layout."""
    if has_global_hooks() or why_not_modules(cnn, _PLAIN_MODULES):
        return False
    return type(cnn) is nn.Sequential and type(cnn[-1]) is nn.Flatten


def _with_channels_last(_: nn.Module, inputs: tuple[th.Tensor]) -> th.Tensor | None:
    images = inputs[0]
    gains = images.is_cpu and images.dtype is th.float32 and images.ndim == 4 and images.shape[1] > _MOST_UNPADDED_CHANNELS
    return images.contiguous(memory_format=th.channels_last) if gains and not th.is_autocast_enabled("cpu") else None


@contextmanager
def channels_last_in(network: nn.Module) -> Iterator[None]:
    """Give each ``NatureCNN`` in ``network`` its frames with the channels last, which speeds up the backward pass."""
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, NatureCNN) and _hides_layout(getattr(module, "cnn", None)):
                hooks.enter_context(module.cnn.register_forward_pre_hook(_with_channels_last))
        yield
