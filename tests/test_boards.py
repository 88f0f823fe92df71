"""BoardCNN."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext import BoardCNN, DualPPO, evaluate, load, make_vec_env
from tests.helpers import assert_same, weights


def board(*shape):
    return spaces.Box(0, 1, shape, np.int8)


@pytest.mark.parametrize(("rows", "columns", "radius"), [(1, 1, 0), (3, 3, 2), (6, 7, 3), (5, 2, 1)])
def test_a_cells_features_equal_a_naive_loop(rows, columns, radius):
    th.manual_seed(0)
    extractor = BoardCNN(board(rows, columns, 2), radius, n_filters=5, features_per_cell=3)
    pieces = th.randint(2, (rows, columns, 2)).float()
    patterns, summary = extractor.cnn[0], extractor.cnn[2]
    expected = th.zeros(3, rows, columns)
    for row, column in np.ndindex(rows, columns):
        found = patterns.bias.clone()
        for other_row, other_column in np.ndindex(rows, columns):
            down, right = other_row - row, other_column - column
            if max(abs(down), abs(right)) <= radius:
                cell = th.tensor([*pieces[other_row, other_column], 1.0])
                found += patterns.weight[:, :, radius + down, radius + right] @ cell
        expected[:, row, column] = (summary.weight[:, :, 0, 0] @ found.relu() + summary.bias).relu()
    assert expected.any()
    assert extractor.features_dim == expected.numel()
    th.testing.assert_close(extractor(pieces[None])[0], expected.flatten())


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (board(42), r"shape \(rows, columns, planes\)"),
        (spaces.Dict(pieces=board(6, 7, 2)), "under 'observation'"),
        (spaces.Box(0, 255, (6, 7, 3), np.uint8), "Use SmallCNN"),
    ],
)
def test_what_is_no_board_is_refused(space, message):
    with pytest.raises(ValueError, match=message):
        BoardCNN(space)


def test_it_plays_against_its_past_selves_and_opens_safely(tmp_path):
    game = "pettingzoo/connect_four_v3"
    settings = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "shared_weights": True, "self_play": {"every": 32}}
    model = DualPPO("MlpPolicy", make_vec_env(game, 2), policy_kwargs={"features_extractor_class": BoardCNN}, **settings)
    model.learn(96).save(tmp_path / "model.zip")
    loaded = load(tmp_path / "model.zip", safe=True)
    assert isinstance(loaded.policy.agents["player_0"].features_extractor, BoardCNN)
    assert_same(weights(loaded), weights(model))
    before, after = (evaluate(each, game, 4, seed=1, opponent="random") for each in (model, loaded))
    assert after.episode_lengths == before.episode_lengths
