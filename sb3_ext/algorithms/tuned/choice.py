"""Choosing between an algorithm's two back ends, and the device that goes with the choice."""

from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.utils import get_device

from sb3_ext.common.algorithm import Algorithm
from sb3_ext.common.overrides import overrides

BackendName = Literal["auto", "tuned", "torch"]
_MOST_WEIGHTS_ON_CPU = 1_000_000


def first_device(device: th.device | str) -> th.device | str:
    """Where a model is built. With ``"auto"`` that is the CPU, so that one which stays there never touches CUDA."""
    return "cpu" if device == "auto" else device


class TwoBackends(Algorithm):
    """An algorithm that runs on kernels where it can, and on torch elsewhere."""

    _option_names: ClassVar[tuple[str, ...]] = ("backend",)
    backend: BackendName
    _is_device_auto: bool
    _announced: str | None = None

    def _why_not_tuned(self, buffer: Any) -> str | None:
        """The first reason why the model needs the torch back end. ``buffer`` is ``None`` for the model's own."""
        raise NotImplementedError

    @property
    def active_backend(self) -> Literal["tuned", "torch"]:
        """The back end that runs the model as it is now."""
        return "torch" if self._why_torch(None) else "tuned"

    def _why_torch(self, buffer: Any) -> str | None:
        if self.backend not in ("auto", "tuned", "torch"):
            raise ValueError(f"backend must be 'auto', 'tuned' or 'torch', not {self.backend!r}.")
        return "backend='torch' was asked for" if self.backend == "torch" else self._why_not_tuned(buffer)

    def _choose_backend(self, buffer: Any = None) -> bool:
        """Whether the tuned back end runs. Asked before each rollout and update, since users add hooks at any time."""
        reason = self._why_torch(buffer)
        if reason and self.backend == "tuned":
            raise ValueError(f"backend='tuned' was asked for, but {reason}. Pass backend='auto' or 'torch'.")
        announcement = f"Using the torch back end, because {reason}" if reason else "Using the tuned back end: MLPs on the CPU"
        if self.verbose >= 1 and announcement != self._announced:
            print(announcement)
        self._announced = announcement
        return reason is None

    def _is_train_replaced(self) -> bool:
        return overrides(self, "train")

    def _place_policy(self) -> None:
        """Move a new policy to the model's device. If that was left to us, a small MLP stays on the CPU."""
        if self._is_device_auto and self.backend != "tuned" and not self._is_small_mlp():
            self._move_to_gpu()
        self._select_gpu()
        self.policy = self.policy.to(self.device)

    def _move_to_gpu(self) -> None:
        self.device = get_device("auto")
        if self.device.type != "cuda":
            return
        if self.verbose >= 1:
            print(f"Moving to the {self.device} device")
        if self.seed is not None:  # As SB3 does for a model that starts there.
            th.backends.cudnn.deterministic = True
            th.backends.cudnn.benchmark = False

    def _select_gpu(self) -> None:
        """The last chance to say which GPU the model's device stands for."""

    def _is_small_mlp(self) -> bool:
        has_convolutions = any(isinstance(module, th.nn.modules.conv._ConvNd) for module in self.policy.modules())
        return not has_convolutions and sum(weights.numel() for weights in self.policy.parameters()) <= _MOST_WEIGHTS_ON_CPU

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_announced", "_is_device_auto"]
