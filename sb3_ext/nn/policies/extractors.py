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


class SmallCNN(BaseFeaturesExtractor):
    """Two convolutions of 3 by 3 and a linear layer, for images too small for ``NatureCNN``, such as MiniGrid's."""

    def __init__(self, observation_space: spaces.Box, features_dim: int = 64, normalized_image: bool = False) -> None:
        if not is_image_space(observation_space, normalized_image=normalized_image):
            raise ValueError(
                f"A CNN needs an image, a 3-D Box of bytes from 0 to 255, not {observation_space}. Keep a normaliser off an "
                "image (norm_obs=False). For one that is scaled already, pass the extractor normalized_image=True."
            )
        super().__init__(observation_space, features_dim)
        channels, *sides = observation_space.shape
        stride, padding = 2 if min(sides) > 12 else 1, 1 if min(sides) < 5 else 0
        self.cnn = nn.Sequential(
            nn.Conv2d(channels, 16, 3, stride, padding), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, padding), nn.ReLU(), nn.Flatten()
        )
        with th.no_grad():
            n_flat = self.cnn(th.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_flat, features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(observations))


def cnn_for(space: spaces.Space) -> type[NatureCNN] | type[SmallCNN]:
    """``NatureCNN`` for an image with its channels first, if that is large enough."""
    return NatureCNN if len(shape := space.shape or ()) == 3 and min(shape[1:]) >= _SMALLEST_CNN_IMAGE else SmallCNN


class ImageAndVectorExtractor(CombinedExtractor):
    """SB3's ``CombinedExtractor``, but an image that is too small for ``NatureCNN`` gets a ``SmallCNN``."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False) -> None:
        small = {
            key: space
            for key, space in observation_space.items()
            if is_image_space(space, normalized_image=normalized_image) and cnn_for(space) is SmallCNN
        }
        stand_ins = dict.fromkeys(small, spaces.Box(0, 1, (cnn_output_dim,)))
        super().__init__(spaces.Dict([*{**observation_space.spaces, **stand_ins}.items()]), cnn_output_dim, normalized_image)
        self.extractors.update({key: SmallCNN(space, cnn_output_dim, normalized_image) for key, space in small.items()})  # type: ignore[arg-type]
        self._observation_space = observation_space
