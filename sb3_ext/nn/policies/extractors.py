"""Features extractors."""

import inspect
import math

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

_SMALLEST_CNN_IMAGE = 36
_BOARD_KEY = "observation"


def default_extractor(space: spaces.Space) -> type[BaseFeaturesExtractor]:
    """The one of SB3's three extractors that suits ``space``."""
    if isinstance(space, spaces.Dict):
        return CombinedExtractor
    is_large_image = is_image_space(space) and min(space.shape[1:]) >= _SMALLEST_CNN_IMAGE  # type: ignore[index]
    return NatureCNN if is_large_image else FlattenExtractor


def extractor_of(policy_class: type) -> type[BaseFeaturesExtractor]:
    """The features extractor that a policy class builds unless it is given another."""
    return inspect.signature(policy_class).parameters["features_extractor_class"].default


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
    """Two 3x3 convolutions and a linear layer, for images too small for ``NatureCNN``, such as MiniGrid's.

    :param features_dim: The number of output features.
    :param normalized_image: Whether the image is scaled already, so that its dtype and bounds are not checked.
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 64, normalized_image: bool = False) -> None:
        if not is_image_space(observation_space, normalized_image=normalized_image):
            raise ValueError(
                f"A CNN needs an image, a 3-D Box of bytes from 0 to 255, not {observation_space}. Keep a normaliser off an "
                "image (norm_obs=False). For one that is scaled already, pass the extractor normalized_image=True."
            )
        super().__init__(observation_space, features_dim)
        channels, *sides = observation_space.shape
        stride = 2 if min(sides) > 12 else 1
        padding = 1 if min(sides) < 5 else 0
        self.cnn = nn.Sequential(
            nn.Conv2d(channels, 16, 3, stride, padding), nn.ReLU(), nn.Conv2d(16, 32, 3, 1, padding), nn.ReLU(), nn.Flatten()
        )
        with th.no_grad():
            n_flat = self.cnn(th.zeros(1, *observation_space.shape)).shape[1]
        self.linear = nn.Sequential(nn.Linear(n_flat, features_dim), nn.ReLU())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.linear(self.cnn(observations))


class BoardCNN(BaseFeaturesExtractor):
    """A features extractor for a game board of shape ``(rows, columns, planes)``: one wide convolution, then a 1x1.

    The board may be the entry ``"observation"`` of a Dict, as in PettingZoo's games. Other entries are not read.

    :param radius: How many cells the first convolution sees in each direction. Connect Four's lines need 3.
    :param n_filters: The output channels of the first convolution.
    :param features_per_cell: The output channels of the second convolution.
    """

    def __init__(
        self, observation_space: spaces.Space, radius: int = 3, n_filters: int = 64, features_per_cell: int = 8
    ) -> None:
        board = observation_space.get(_BOARD_KEY) if isinstance(observation_space, spaces.Dict) else observation_space
        if not isinstance(board, spaces.Box) or len(board.shape) != 3:
            raise ValueError(
                f"BoardCNN needs a Box of shape (rows, columns, planes), alone or under {_BOARD_KEY!r}, "
                f"not {observation_space}."
            )
        if is_image_space(board):
            raise ValueError(f"{board} is an image, whose axes SB3 reorders. Use SmallCNN, or give the board another dtype.")
        rows, columns, planes = board.shape
        super().__init__(observation_space, rows * columns * features_per_cell)
        self.cnn = nn.Sequential(
            nn.Conv2d(planes + 1, n_filters, 2 * radius + 1, padding=radius),
            nn.ReLU(),
            nn.Conv2d(n_filters, features_per_cell, 1),
            nn.ReLU(),
            nn.Flatten(),
        )

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        board = observations[_BOARD_KEY] if isinstance(observations, dict) else observations
        # A plane of ones tells an empty cell from the zeros beyond the edge.
        planes = th.cat([board, th.ones_like(board[..., :1])], dim=-1)
        return self.cnn(planes.permute(0, 3, 1, 2))


def cnn_for(space: spaces.Space) -> type[NatureCNN] | type[SmallCNN]:
    """``NatureCNN`` for a channels-first image that is large enough for it, and otherwise ``SmallCNN``."""
    shape = space.shape or ()
    return NatureCNN if len(shape) == 3 and min(shape[1:]) >= _SMALLEST_CNN_IMAGE else SmallCNN


class ImageAndVectorExtractor(CombinedExtractor):
    """SB3's ``CombinedExtractor``, but an image that is too small for ``NatureCNN`` gets a ``SmallCNN``."""

    def __init__(self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False) -> None:
        small = {
            key: space
            for key, space in observation_space.items()
            if is_image_space(space, normalized_image=normalized_image) and cnn_for(space) is SmallCNN
        }
        # SB3 would build a NatureCNN for a small image and fail, so it is shown a vector of the CNN's output size instead.
        members = {**observation_space.spaces, **dict.fromkeys(small, spaces.Box(0, 1, (cnn_output_dim,)))}
        super().__init__(spaces.Dict(list(members.items())), cnn_output_dim, normalized_image)
        for key, space in small.items():
            self.extractors[key] = SmallCNN(space, cnn_output_dim, normalized_image)  # type: ignore[arg-type]
        self._observation_space = observation_space
