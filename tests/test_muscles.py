"""The muscle tasks. Most of these need the real simulators, which `make muscles` installs."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from sb3_ext import GAC, load, make_vec_env
from sb3_ext.cli import main
from sb3_ext.envs import ActionRepeat, L2MShapedReward, MirroredGait, MuscleGroups
from sb3_ext.envs.tasks import l2m
from tests.helpers import assert_same

needs_opensim = pytest.mark.skipif(not find_spec("opensim"), reason="run `make muscles`")
needs_myosuite = pytest.mark.skipif(not find_spec("myosuite"), reason="run `make muscles`")
SOME_EXCITATIONS = np.random.default_rng(0).uniform(0, 1, (30, 22)).astype(np.float32)


@pytest.mark.parametrize(
    ("env_id", "module", "extra"), [("L2M2019-v0", "opensim", "l2m"), ("myoAbsent-v0", "myosuite", "myo")]
)
def test_a_missing_simulator_names_its_extra(env_id, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"\[{extra}\]"):
        GAC("MlpPolicy", env_id)


def test_the_shaped_reward_is_refused_for_another_env():
    (env := L2MShapedReward(gym.make("Pendulum-v1"))).reset()
    with pytest.raises(ValueError, match="Remove the wrapper"):
        env.step(env.action_space.sample())


class Turned:
    """Stands in for osim-rl's simulator. It faces left and stands still, while its target lies along the world's x."""

    time_limit = 6

    def __init__(self, falls_at):
        self.falls_at, self.osim_model = falls_at, SimpleNamespace(istep=0)
        self.vtgt = SimpleNamespace(get_vtgt=lambda _: np.array([[1.0], [0.0]]))

    def step(self, action, project):
        self.osim_model.istep += 1
        return None, 0.1, self.is_done() or self.osim_model.istep == self.time_limit, {}

    def is_done(self):
        return self.osim_model.istep == self.falls_at

    def get_observation(self):
        return np.zeros(339)

    def get_state_desc(self):
        still, angles = {"pelvis": [0, 0, 0]}, {"ground_pelvis": [0, 0, np.pi / 2]}
        return {"body_pos": still, "body_vel": still, "joint_pos": angles, "muscles": {"soleus": {"activation": 0.5}}}


@pytest.mark.parametrize(("falls_at", "n_steps", "ends"), [(9, 2, (False, True)), (6, 2, (True, True)), (5, 1, (True, False))])
def test_a_skip_ends_with_the_episode_and_the_target_turns_with_the_pelvis(falls_at, n_steps, ends, monkeypatch):
    monkeypatch.setattr(l2m, "build_simulator", lambda *_: Turned(falls_at))
    env = l2m.L2M2019Env()
    assert env.step(None)[2:4] == (False, False)
    obs, reward, terminated, truncated, info = env.step(None)
    assert (terminated, truncated) == ends
    assert (reward, info["shaped_reward"]) == pytest.approx((0.1 * n_steps, (10 - 3 - 0.25) * n_steps))
    assert obs[97:] == pytest.approx([0, -1], abs=1e-7)


def started(seed=0, **kwargs):
    (env := l2m.L2M2019Env(integrator_accuracy=1e-3, **kwargs)).reset(seed=seed)
    return env


@needs_opensim
def test_frame_skip_sums_the_native_and_the_shaped_rewards():
    skipping, single = started(frame_skip=3), started(frame_skip=1)
    for action in SOME_EXCITATIONS[:3]:
        obs, native, _, _, info = skipping.step(action)
        expected_native = expected_shaped = 0
        for _ in range(3):
            expected_obs, reward, *_ = single.step(action)
            model, state = single.simulator.osim_model, single.simulator.get_state_desc()
            error = np.linalg.norm(np.array(state["body_vel"]["pelvis"])[[0, 2]] * [1, -1] - single._target_velocity(state))
            effort = sum(model.muscleSet.get(i).getActivation(model.state) ** 2 for i in range(22))
            expected_native, expected_shaped = expected_native + reward, expected_shaped + 10 - 3 * error - effort
            expected_shaped += 10 * (error < 0.3)
        assert obs.shape == (99,) and skipping.observation_space.contains(obs)
        assert_same(obs, expected_obs)
        assert (native, info["shaped_reward"]) == pytest.approx((expected_native, expected_shaped))


@needs_opensim
def test_the_target_is_in_the_frame_of_the_observed_velocity():
    env = started()
    model = env.simulator.osim_model
    model.state.getQ()[2] = 1.0  # The yaw.
    model.reset_manager()
    for action in SOME_EXCITATIONS[:3]:
        env.step(action)
    along_x, _, along_z = env.simulator.get_state_desc()["body_vel"]["pelvis"]
    env.simulator.vtgt.get_vtgt = lambda _: np.array([along_x, -along_z])
    observed = env.simulator.get_observation_dict()["pelvis"]["vel"][:2]
    np.testing.assert_allclose(env._observe()[97:], observed, rtol=1e-5)
    assert not np.allclose(observed, [along_x, -along_z], rtol=0.2)


@needs_opensim
def test_frame_skip_stops_at_the_time_limit_and_a_fall_on_the_last_step_terminates():
    env = started()
    env.simulator.time_limit = env.simulator.spec.timestep_limit = 6
    assert [env.step(action)[2:4] for action in SOME_EXCITATIONS[:2]] == [(False, False), (False, True)]
    assert env.simulator.osim_model.istep == 6
    env.simulator.time_limit = env.simulator.spec.timestep_limit = 2500
    env.reset(seed=0)
    n_actions = next(n for n in range(1, 100) if env.step(np.zeros(22))[2])
    env.simulator.time_limit = env.simulator.spec.timestep_limit = env.simulator.osim_model.istep
    env.reset(seed=0)
    assert [env.step(np.zeros(22))[2] for _ in range(n_actions)] == [False] * (n_actions - 1) + [True]


@needs_opensim
def test_the_seed_alone_decides_an_episode_and_nothing_stays_patched():
    import opensim

    controller, global_state = opensim.PrescribedController, np.random.get_state()
    env = started()
    first, other, again = ((env.reset(seed=seed), env.step(SOME_EXCITATIONS[seed]))[1][0] for seed in (1, 2, 1))
    assert_same(first, again)
    assert not np.array_equal(first[97:], other[97:])
    assert_same(np.random.get_state(), global_state)
    assert opensim.PrescribedController is controller and "envs.target" not in sys.modules


@needs_opensim
def test_logs_keep_the_native_reward_while_the_learner_gets_the_shaped_one():
    env = make_vec_env("L2M2019-v0", wrapper_class=L2MShapedReward, env_kwargs={"integrator_accuracy": 1e-3})
    env.reset()
    _, rewards, _, infos = env.step(SOME_EXCITATIONS[:1])
    assert rewards[0] == pytest.approx(infos[0]["shaped_reward"])
    assert env.env_method("get_wrapper_attr", "rewards") == [[pytest.approx(0.4)]]  # 0.1 for each step alive.


@pytest.mark.parametrize(
    ("env_id", "params"),
    [
        pytest.param("L2M2019-v0", ["env_kwargs:dict(integrator_accuracy=0.001)"], marks=needs_opensim),
        pytest.param("myoLegWalk-v0", [], marks=needs_myosuite),
    ],
)
def test_the_shipped_config_trains_in_workers_and_resumes_exactly(env_id, params, tmp_path, capsys):
    arguments = f"train --algo gac --env {env_id} --vec-env subproc -n 120 --save-freq 80 --eval-freq -1 --verbose 0 --seed 0"
    small = "n_envs:2 learning_starts:20 random_steps:30 train_freq:10 gradient_steps:2 buffer_size:1000"
    assert main([*arguments.split(), "-f", str(tmp_path), "-params", *small.split(), *params]) == 0
    run = tmp_path / f"gac/{env_id}_1"
    unbroken = load(run / env_id)
    assert unbroken._n_updates == 10
    for name in (env_id, "rl_model_120_steps"):
        (run / f"{name}.zip").unlink()
    assert main(["train", "--resume", str(run), "--verbose", "0"]) == 0
    assert "not exactly" not in capsys.readouterr().err
    assert_same(load(run / env_id).get_parameters(), unbroken.get_parameters())


def test_a_repeated_action_earns_each_steps_reward_and_stops_with_the_episode():
    plain, repeated = (gym.make("Pendulum-v1", max_episode_steps=6) for _ in range(2))
    repeated = ActionRepeat(repeated, 4)
    plain.reset(seed=0)
    repeated.reset(seed=0)
    for torque, n_steps in ((1.0, 4), (-2.0, 2)):
        steps = [plain.step(np.float32([torque])) for _ in range(n_steps)]
        obs, reward, _, truncated, _ = repeated.step(np.float32([torque]))
        assert (obs.tolist(), truncated) == (steps[-1][0].tolist(), n_steps == 2)
        assert reward == pytest.approx(sum(step[1] for step in steps))
    assert (plain.metadata["render_fps"], repeated.metadata["render_fps"]) == (30, 7.5)
    with pytest.raises(ValueError, match="n_steps"):
        ActionRepeat(plain, 0)


@pytest.fixture
def humanoid():
    """Its actuators are motors, but they have names and sides as muscles do."""
    pytest.importorskip("mujoco")
    return gym.make("Humanoid-v5")


def test_the_actuators_of_a_group_get_its_action_and_the_others_keep_their_own(humanoid):
    env = MuscleGroups(humanoid, [["*t_hip_?"], ["right_knee", "right_elbow"]])
    env.reset(seed=0)
    action = np.linspace(-0.4, 0.4, 11, dtype=np.float32)
    assert env.action_space.contains(action)
    env.step(action)
    model, data = env.unwrapped.model, env.unwrapped.data
    own = iter(action[2:])
    for index in range(model.nu):
        name = model.actuator(index).name
        expected = action[0] if "hip" in name else action[1] if name in ("right_knee", "right_elbow") else next(own)
        assert data.ctrl[index] == expected, name


def test_each_side_has_groups_of_its_own(humanoid):
    env = MuscleGroups(humanoid, [["abdomen", "left_hip"], ["right_hip"]], sides=["_x", "_z"])
    names = [env.unwrapped.model.actuator(index).name for index in range(17)]
    source = dict(zip(names, env.action(np.arange(15)), strict=True))
    assert [source[name] for name in ("abdomen_x", "left_hip_x", "right_hip_x")] == [0, 0, 1]
    assert [source[name] for name in ("abdomen_z", "left_hip_z", "right_hip_z")] == [2, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [["soleus"]]}, "No muscle is called 'soleus'. Choose from: abdomen_y"),
        ({"groups": [["*knee"], ["left*"]]}, "'left_knee' is in two groups"),
        ({"groups": ["left_knee", "right_knee"]}, "lists of names"),
        ({"groups": [[]]}, "lists of names"),
        ({"groups": [["abdomen"]], "sides": "_x"}, "sides as a list"),
    ],
)
def test_groups_that_do_not_fit_the_model_are_refused(humanoid, arguments, message):
    with pytest.raises(ValueError, match=message):
        MuscleGroups(humanoid, **arguments)


def test_groups_are_refused_for_an_env_without_actuators():
    with pytest.raises(ValueError, match="needs a MuJoCo env"):
        MuscleGroups(gym.make("Pendulum-v1"), [["soleus"]])


def test_groups_are_refused_where_the_actions_are_no_longer_the_actuators(humanoid):
    with pytest.raises(ValueError, match="one action for each actuator"):
        MuscleGroups(MuscleGroups(humanoid, [["*knee"]]), [["*elbow"]])


def mirror(task):
    """Reflect the walker's state from left to right, and move its clock on by half a gait cycle."""
    import mujoco

    model, data = task.model, task.data
    qpos, qvel = data.qpos.copy(), data.qvel.copy()
    for index in range(1, model.njnt):
        joint = model.joint(index)
        twin = model.joint(joint.name[:-1] + {"l": "r", "r": "l"}[joint.name[-1]])
        data.qpos[joint.qposadr], data.qvel[joint.dofadr] = qpos[twin.qposadr], qvel[twin.dofadr]
    w, x, y, z = qpos[3:7]
    data.qpos[:7] = [-qpos[0], qpos[1], qpos[2], -z, y, x, -w]
    data.qvel[:6] = qvel[:6] * [-1, 1, 1, -1, 1, -1]
    task._project_joint_couplings()
    mujoco.mj_forward(model, data)
    task.steps += task.hip_period // 2


@needs_myosuite
def test_a_mirrored_walker_half_a_cycle_later_sees_and_earns_the_same():
    import myosuite  # noqa: F401

    plain, mirrored = (MirroredGait(gym.make("myoLegWalk-v0")) for _ in range(2))
    for env in (plain, mirrored):
        env.reset(seed=0)
    mirror(mirrored.unwrapped)
    for action in np.random.default_rng(0).uniform(0, 1, (5, 80)).astype(np.float32):
        obs, reward, *_ = plain.step(action)
        mirrored_obs, mirrored_reward, *_ = mirrored.step(action)
        np.testing.assert_allclose(mirrored_obs, obs, rtol=0.01, atol=0.01)
        assert mirrored_reward == pytest.approx(reward, rel=0.01)
    np.testing.assert_allclose(plain.unwrapped.data.ctrl, action**3, rtol=1e-6)
    np.testing.assert_allclose(mirrored.unwrapped.data.ctrl, np.roll(action**3, 40), rtol=1e-6)


def test_the_mirrored_gait_is_refused_for_another_env(humanoid):
    with pytest.raises(ValueError, match="needs MyoSuite's myoLegWalk-v0"):
        MirroredGait(humanoid)
