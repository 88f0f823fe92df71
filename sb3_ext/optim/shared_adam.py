"""Adam whose weights and moments several processes update without a lock (Mnih et al., 2016)."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import torch as th


class SharedAdam(th.optim.Adam):
    """``torch.optim.Adam``, with its state allocated before the first step, so that it can be shared."""

    def __init__(self, params: Iterable[th.Tensor], lr: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(params, lr, **kwargs)
        names = ["exp_avg", "exp_avg_sq"]
        if self.defaults["amsgrad"]:
            names.append("max_exp_avg_sq")
        for parameter in self.parameters():
            self.state[parameter] = {"step": th.zeros(()), **{name: th.zeros_like(parameter) for name in names}}

    def parameters(self) -> list[th.Tensor]:
        """The parameters of all groups, in order."""
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def tensors(self) -> Iterator[th.Tensor]:
        """Every tensor that a step changes: each parameter, followed by its optimiser state."""
        for parameter in self.parameters():
            yield parameter.detach()
            yield from (self.state[parameter][name] for name in sorted(self.state[parameter]))

    def shared_copy(self) -> "SharedAdam":
        """A copy with its own weights and state, in shared memory. Pass it to processes of ``torch.multiprocessing``."""
        shared = deepcopy(self)
        for parameter in shared.parameters():
            parameter.grad = None
            for tensor in (parameter, *shared.state[parameter].values()):
                tensor.share_memory_()
        return shared

    def step_with(self, gradients: Iterable[th.Tensor | None]) -> None:
        """Take a step along a worker's gradients, one for each parameter. Each process has its own ``grad``."""
        for parameter, gradient in zip(self.parameters(), gradients, strict=True):
            parameter.grad = gradient
        self.step()
        self.zero_grad()
