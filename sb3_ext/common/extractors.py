"""Features extractors."""

import math

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

_SMALLEST_CNN_IMAGE = 36


def default_extractor(space: spaces.Space) -> type[BaseFeaturesExtractor]:
    """The one of SB3's three extractors that suits ``space``."""
    if isinstance(space, spaces.Dict):
        return CombinedExtractor
    is_large_image = is_image_space(space) and min(space.shape[1:]) >= _SMALLEST_CNN_IMAGE  # type: ignore[index]
    return NatureCNN if is_large_image else FlattenExtractor


class NarrowCNN(NatureCNN):
    """SB3's ``NatureCNN`` with 32 channels in its last convolution, not 64.

    On Atari that shrinks K-FAC's largest factor from 3,137 rows to 1,569. Pass ``net_arch=[]`` with it, since SB3 adds
    hidden layers after any extractor but its own.
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 512, normalized_image: bool = False) -> None:
        super().__init__(observation_space, features_dim, normalized_image)
        self.cnn[4] = nn.Conv2d(64, 32, kernel_size=3)
        with th.no_grad():
            n_flat = math.prod(self.cnn(th.zeros(1, *observation_space.shape)).shape)
        self.linear[0] = nn.Linear(n_flat, features_dim)
