"""The names of the back ends, and the device that goes with the choice between them."""

from typing import Literal

import torch as th
from stable_baselines3.common.utils import get_device

from sb3_ext.training.algorithm import Algorithm

BackendName = Literal["auto", "tuned", "torch"]
_MAX_WEIGHTS_ON_CPU = 1_000_000


def first_device(device: th.device | str) -> th.device | str:
    """The device to build a model on. ``"auto"`` gives the CPU, so that a model which stays there never touches CUDA."""
    return "cpu" if device == "auto" else device


def choose_device(model: Algorithm, needs_gpu: bool = False) -> None:
    """Resolve ``device="auto"`` once the policy is built. A small MLP stays on the CPU, unless ``needs_gpu``."""
    if not model._is_device_auto or model.backend == "tuned" or (_is_small_mlp(model.policy) and not needs_gpu):
        return
    model.device = get_device("auto")
    if model.device.type != "cuda":
        return
    if model.verbose >= 1:
        print(f"Moving to the {model.device} device")
    if model.seed is not None:  # As SB3 does for a model that starts there.
        th.backends.cudnn.deterministic = True
        th.backends.cudnn.benchmark = False


def _is_small_mlp(policy: th.nn.Module) -> bool:
    has_convolutions = any(isinstance(module, th.nn.modules.conv._ConvNd) for module in policy.modules())
    return not has_convolutions and sum(weights.numel() for weights in policy.parameters()) <= _MAX_WEIGHTS_ON_CPU
