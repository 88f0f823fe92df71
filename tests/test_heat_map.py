"""The labels of cross-play's heat map."""

import pytest

from sb3_ext.zoo.analysis.heat_map import short_labels


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["logs/robot/ppo/Env_1", "logs/pair/ppo/Env_1"], ["robot", "pair"]),
        (["a/ppo/Env_1", "b/ppo/Env_1", "b/ppo/Env_2"], ["a/Env_1", "b/Env_1", "b/Env_2"]),
        (["a/ppo/Env-v0_1", "b/ppo/Env-v0_1", "b/ppo/Env-v0_2"], ["a/run 1", "b/run 1", "b/run 2"]),
        (["ppo/Env-v0_1", "ppo/Env-v1_1"], ["Env-v0_1", "Env-v1_1"]),
        (["run", "run/checkpoints/early.zip"], ["run", "checkpoints/early.zip"]),
        (["logs/run", "logs/run"], ["logs/run", "logs/run"]),
        (["x" * 60 + "1", "y"], ["..." + "x" * 47 + "1", "y"]),
    ],
)
def test_labels_keep_what_tells_the_runs_apart(paths, expected):
    labels = short_labels(paths)
    assert [labels[path] for path in paths] == expected
