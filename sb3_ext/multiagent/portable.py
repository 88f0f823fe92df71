"""The extractor that is embedded in an exported agent. It is pickled by value, so it must import nothing of this package."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class NormalisingExtractor(BaseFeaturesExtractor):
    """Normalises observations like a ``Scaling`` with the same arguments, then runs the agent's own extractor."""

    def __init__(
        self, space: spaces.Space, inner_class: type, inner_kwargs: dict[str, Any], moments: Any, clip: float, n_frames: int
    ) -> None:
        inner = inner_class(space, **inner_kwargs)
        super().__init__(space, inner.features_dim)
        self.inner = inner
        self.moments = moments
        self.clip = clip
        self.n_frames = n_frames

    def forward(self, obs: Any) -> th.Tensor:
        return self.inner(self._normalised(obs, self.moments))

    def _normalised(self, raw: Any, moments: Any) -> Any:
        if isinstance(moments, dict):
            return {key: self._normalised(value, moments[key]) for key, value in raw.items()}
        if moments is None:
            return raw
        mean, std = th.as_tensor(moments, dtype=raw.dtype, device=raw.device)
        scores = ((raw - mean) / std).clamp(-self.clip, self.clip)
        if self.n_frames == 1:
            return scores
        frames = len(raw), -1, self.n_frames, raw.shape[-1] // self.n_frames
        is_real = (raw.reshape(frames) != 0).any(dim=(1, 3), keepdim=True)
        is_real[:, :, -1] = True
        return (scores.reshape(frames) * is_real).reshape(raw.shape)
