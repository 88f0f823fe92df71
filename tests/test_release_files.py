"""The files that a release wrote still open, with the right values."""

import copy
import pickle
import shutil
import sys
import zipfile
from unittest.mock import patch

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

import sb3_ext
from tests.release import RELEASES, commands, models, read_yaml, unfinished

STOCK_CLASSES = {"sac": sb3.SAC, "td3": sb3.TD3, "tqc": sb3_contrib.TQC}
BUFFER_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def paths(pattern):
    return [
        pytest.param(path, id=f"{release.name}-{path.name}") for release in RELEASES for path in sorted(release.glob(pattern))
    ]


def expected_for(path, name):
    return read_yaml(path.parent / "expected.yml")[name]


def assert_behaves_as_it_did(policy, path):
    behaviour = models.behaviour_of(policy)
    for key, expected in expected_for(path, path.name).items():
        np.testing.assert_allclose(behaviour[key], expected, rtol=1e-6, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("load", [sb3.PPO.load, sb3_ext.load], ids=["sb3", "ours"])
@pytest.mark.parametrize("path", paths("embedding/*.zip"))
def test_a_stock_model_that_names_our_class_acts_as_it_did(path, load):
    policy = load(path, device="cpu").policy
    assert_behaves_as_it_did(policy, path)
    if path.stem in sb3_ext.PPO.policy_aliases:
        assert type(policy) is sb3_ext.PPO.policy_aliases[path.stem]
    else:
        assert type(policy.features_extractor) is getattr(sb3_ext, path.stem)


@pytest.mark.parametrize("path", paths("embedding/*.pth"))
def test_a_saved_policy_acts_as_it_did(path):
    classes = {**sb3_ext.PPO.policy_aliases, "SplitPolicy": sb3_ext.SplitPolicy}
    policy = classes[path.stem.partition("-")[0]].load(path, device="cpu")
    assert_behaves_as_it_did(policy, path)


@pytest.mark.parametrize("path", paths("embedding/specs.pkl"))
def test_pickled_specs_equal_new_ones(path):
    assert pickle.loads(path.read_bytes()) == {name: sb3_ext.AgentSpec(**fields) for name, fields in models.SPECS.items()}


def skip_under_another_python(path):
    with zipfile.ZipFile(path) as archive:
        system = archive.read("system_info.txt").decode()
    if f"Python: {sys.version_info.major}.{sys.version_info.minor}." not in system:
        pytest.skip("An exported agent holds bytecode, which SB3 runs only under the same minor version of Python.")


@pytest.mark.parametrize("load", [sb3.PPO.load, sb3_ext.load], ids=["sb3", "ours"])
@pytest.mark.parametrize("path", paths("exported/*.zip"))
def test_an_exported_agent_acts_on_raw_observations_as_it_did_in_its_team(path, load):
    if load is not sb3_ext.load:
        skip_under_another_python(path)
    actions = models.behaviour_of(load(path, device="cpu").policy)["actions"]
    np.testing.assert_allclose(np.ravel(actions), expected_for(path, path.stem), atol=1e-5)


@pytest.mark.parametrize("path", paths("exported/*.zip"))
def test_an_exported_agent_joins_a_new_team_with_its_weights_and_statistics(path):
    team = models.exporting_team()
    column = list(team.policy.agents).index(path.stem)
    expected = expected_for(path, path.stem)
    assert not np.allclose(models.team_actions(team)[:, column], expected, atol=1e-3)

    team.replace_agent(path.stem, path)
    team.unfreeze(path.stem)  # Only an agent whose weights were copied in can be unfrozen.
    np.testing.assert_allclose(models.team_actions(team)[:, column], expected, atol=1e-5)


def learned_state(model):
    """The weights with their targets, the optimisers' moments, and the entropy coefficient."""
    parameters = model.get_parameters()
    state = {name: entry["state"] for name, entry in parameters.items() if name.endswith("optimizer")}
    state["policy"] = dict(parameters["policy"])
    if getattr(model, "log_ent_coef", None) is not None:
        state["log_ent_coef"] = model.log_ent_coef.detach()
    return copy.deepcopy(state)


def transitions(buffer, n_rows):
    rows = {}
    for name in BUFFER_ARRAYS:
        arrays = getattr(buffer, name)
        entries = arrays if isinstance(arrays, dict) else {"": arrays}
        rows[name] = {key: array[:n_rows].copy() for key, array in entries.items()}
    return rows


def assert_equal_arrays(actual, expected):
    th.testing.assert_close(actual, expected, rtol=0, atol=0)


def resume_and_watch(folder):
    """Run ``train --resume``, and return what the model held as training began."""
    start = {}
    on_training_start = BaseCallback.on_training_start

    def look(callback, *args, **kwargs):
        if not start:
            model = callback.model
            start["timesteps"] = model.num_timesteps
            start["learned"] = learned_state(model)
            start["transitions"] = transitions(model.replay_buffer, model.replay_buffer.size())
            start["statistics"] = unfinished.statistics_of(model)
        on_training_start(callback, *args, **kwargs)

    with patch.object(BaseCallback, "on_training_start", look):
        commands.run("train", "--resume", folder, "--verbose", 0)
    return start


@pytest.mark.parametrize("path", paths("unfinished/*/"))
def test_an_unfinished_run_resumes_whole_and_finishes(path, tmp_path):
    folder = shutil.copytree(path, tmp_path / "run")
    buffer = pickle.loads((path / f"rl_model_replay_buffer_{unfinished.STOP}_steps.pkl").read_bytes())
    stored = transitions(buffer, buffer.pos)
    # SB3 reads the checkpoint by itself, and so is the oracle.
    stock_class = STOCK_CLASSES[path.name.partition("-")[0]]
    checkpoint = path / f"rl_model_{unfinished.STOP}_steps.zip"
    saved = stock_class.load(checkpoint, device="cpu", custom_objects=unfinished.no_hindsight())
    expected = expected_for(path, path.name)

    start = resume_and_watch(folder)

    assert start["timesteps"] == unfinished.STOP
    assert_equal_arrays(start["learned"], learned_state(saved))
    assert_equal_arrays(start["transitions"], stored)
    assert start["statistics"] == pytest.approx(expected["statistics at the stop"])
    assert unfinished.counters_of(folder) == expected["counters at the end"]

    final = unfinished.final_model(folder)
    assert not np.allclose(final.policy.parameters_to_vector(), saved.policy.parameters_to_vector())
    final_buffer = pickle.loads((folder / "replay_buffer.pkl").read_bytes())
    assert final_buffer.pos * final_buffer.n_envs == unfinished.TOTAL
    assert_equal_arrays(transitions(final_buffer, buffer.pos), stored)
    # The episode that was under way goes on from where it stood.
    for key, observations in transitions(final_buffer, buffer.pos + 1)["observations"].items():
        np.testing.assert_allclose(observations[-1], stored["next_observations"][key][-1], atol=1e-6)
    for monitor in path.glob("*.monitor.csv"):
        assert (folder / monitor.name).read_text().startswith(monitor.read_text())
