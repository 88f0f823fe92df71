"""ScratchAssist on MuJoCo, and the Assistive Gym adapter on stand-ins with its two interfaces."""

import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import yaml
from gymnasium.utils.env_checker import check_env

from sb3_ext import CheckpointCallback, DualPPO, load, make_vec_env, resume
from sb3_ext.cli import main
from sb3_ext.envs import AssistiveGymEnv
from sb3_ext.envs.tasks.scratch import GENTLE_FORCE, RUBBING_NEEDED, SPOT_RADIUS, ScratchAssistEnv
from tests.helpers import assert_same, weights
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401

FORMS = {"": ["robot", "human"], "Static": ["robot"], "TwoRobots": ["robot1", "robot2"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_gymnasiums_check_publishes_its_agents_and_resumes_exactly(form):
    env_id = f"sb3_ext/ScratchAssist{form}-v0"
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)
    model = DualPPO("MlpPolicy", make_vec_env(env_id, normalize=True), n_steps=64, n_epochs=1, seed=0)
    assert list(model.policy.agents) == FORMS[form]
    model.learn(256, CheckpointCallback(128, "."))
    assert_same(weights(resume("rl_model_128_steps.zip", make_vec_env(env_id), CheckpointCallback(128, "."))), weights(model))


def towards(env, target, robot=0):
    """The robot's action that moves its tool to `target`, by damped least squares."""
    jacobian, joints = np.zeros((3, env.model.nv)), slice(5 * robot + 5, 5 * robot + 10)
    mujoco.mj_jacGeom(env.model, env.data, jacobian, None, env.model.geom(f"tool{robot}").id)
    own = jacobian[:, joints]
    step = own.T @ np.linalg.solve(own @ own.T + 1e-3 * np.eye(3), target - env._itches[robot].tool) / 0.1
    return step / max(np.abs(step).max(), 1)


def substeps_of(env, action):
    """On a copy: for each substep, the force on the spot, and all force on the person."""
    twin, felt = copy.deepcopy(env), []
    model, data, itch = twin.model, twin.data, twin._itches[0]
    data.ctrl[5:] = data.qpos[5:] + 0.1 * action
    for _ in range(5):
        mujoco.mj_step(model, data)
        itch.locate()
        on_spot = total = 0.0
        for index, contact in enumerate(data.contact):
            mujoco.mj_contactForce(model, data, index, wrench := np.zeros(6))
            if sorted(model.geom_group[contact.geom]) == [1, 2]:
                total += wrench[0]
                is_near = np.linalg.norm(contact.pos - itch.spot) <= SPOT_RADIUS
                on_spot += wrench[0] * (is_near and set(contact.geom) == {itch.tool_geom, itch.limb_geom})
        felt.append((on_spot, total))
    return np.array(felt).T


def test_forces_rewards_and_success_follow_mujocos_contacts_in_every_substep():
    """A scripted robot goes for the spot, and rubs on it or beside it."""
    env, successes, force_elsewhere = ScratchAssistEnv("static"), 0, 0.0
    for seed in range(6):
        env.reset(seed=seed)
        itch, forces = env._itches[0], []
        for step in range(100):
            along = env.data.geom_xmat[itch.limb_geom].reshape(3, 3)[:, 2]
            offset = 0.08 * itch.normal if step < 35 else 0.01 * itch.normal + 0.02 * np.sign(np.sin(step)) * along
            action, rubbed = towards(env, itch.spot + offset + 0.06 * along * (seed % 3 == 2)), itch.rubbed
            on_spot, total = substeps_of(env, action)
            _, reward, _, _, info = env.step(action)
            forces += total.tolist()
            force_elsewhere += (total - on_spot).mean()
            assert info["total_force_on_human"] == pytest.approx(total.mean())
            assert itch.rubbed == rubbed or 0 < on_spot.max() <= GENTLE_FORCE
            unwelcome = (total - np.minimum(on_spot, GENTLE_FORCE)).mean()
            penalty = np.linalg.norm(itch.spot - itch.tool) + 0.02 * unwelcome + 0.01 * action @ action
            assert reward == pytest.approx(100 * (itch.rubbed - rubbed) - penalty)
        expected = {"mean_force_on_human": np.mean(forces), "peak_force_on_human": max(forces)}
        assert info["episode_stats"] == pytest.approx(expected)
        assert info["is_success"] == (itch.rubbed >= RUBBING_NEEDED)
        successes += info["is_success"]
    assert successes >= 1
    assert force_elsewhere > 10


def test_a_copy_goes_on_as_the_original_does():
    env = ScratchAssistEnv()
    env.reset(seed=0)
    twin = copy.deepcopy(env)
    assert_same(*([each.step(np.ones(10))[0], each.reset(seed=1)[0]] for each in (env, twin)))


def test_the_humans_arm_has_limits_and_a_weak_one_cannot_be_held_out():
    env, heights = ScratchAssistEnv(), {}
    for seed in range(12):
        env.reset(seed=seed)
        for _ in range(60):
            env.step(np.array([-1, -1, 0, 0, 0, 1, -1, 0, -1, 1]))
            assert (np.abs(env.data.qfrc_actuator[:5]) <= env.model.jnt_actfrcrange[:5, 1] + 1e-9).all()
        low, high = env.model.jnt_range[:5].T
        assert ((low - 0.05 < env.data.qpos[:5]) & (env.data.qpos[:5] < high + 0.05)).all()
        heights[env.strength] = env.data.site("wrist").xpos[2]
    assert heights[max(heights)] > heights[min(heights)] + 0.2


def test_each_of_two_robots_earns_its_own_reward():
    env, returns = ScratchAssistEnv("two_robots"), []
    for mover in (0, 1):
        env.reset(seed=0)
        action = np.zeros((2, 5))
        for _ in range(30):
            action[mover] = towards(env, env._itches[mover].spot + 0.05 * env._itches[mover].normal, mover)
            _, reward, _, _, info = env.step(action.reshape(-1))
        returns.append([info["reward_robot1"], info["reward_robot2"]])
        assert reward == np.mean(returns[-1])
    assert returns[0][0] > returns[1][0] and returns[1][1] > returns[0][1]


def old_box(size):
    """The old gym's Box is no Gymnasium space."""
    return SimpleNamespace(shape=(size,), low=-np.ones(size, np.float32), high=np.ones(size, np.float32))


class FlatStandIn:
    """Assistive Gym 0.1: flat arrays, lengths in `info`, four values from `step`, and a time limit outside the env."""

    def __init__(self):
        self.observation_space, self.action_space = old_box(5), old_box(3)

    def seed(self, seed=None):
        self.np_random = np.random.RandomState(seed)

    def reset(self):
        self.iteration = 0
        return self.np_random.normal(size=5)

    def step(self, action):
        self.iteration += 1
        info = {"total_force_on_human": float(self.iteration), "task_success": int(self.iteration > 3)}
        info |= {"obs_robot_len": 3, "obs_human_len": 2, "action_robot_len": 2, "action_human_len": 1}
        return np.append(action, self.np_random.normal(size=2)), 1.0, False, info

    def close(self):
        pass


class DictStandIn(FlatStandIn):
    """Its co-op envs since 1.0, which exchange dicts although their spaces are flat."""

    action_space_robot, action_space_human = old_box(2), old_box(1)

    def reset(self):
        return dict(zip(("robot", "human"), np.split(super().reset(), [3]), strict=True))

    def step(self, action):
        assert (action["robot"].shape, action["human"].shape) == ((2,), (1,))
        obs, reward, _, info = super().step(np.concatenate([action["robot"], action["human"]]))
        dones = dict.fromkeys(("robot", "human", "__all__"), self.iteration >= 200)
        return {"robot": obs[:3], "human": obs[3:]}, {"robot": reward, "human": reward}, dones, {"robot": info, "human": info}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("stand_in", [FlatStandIn, DictStandIn])
def test_both_forms_of_assistive_gym_train_from_the_references_settings(stand_in, monkeypatch, capsys):
    env = AssistiveGymEnv(stand_in())
    check_env(env, skip_render_check=True)
    assert_same(env.step(np.array([0.25, 0.5, 1]))[0][:3], [0.25, 0.5, 1])
    monkeypatch.setitem(sys.modules, "assistive_gym.envs", SimpleNamespace(ScratchItchJacoHumanEnv=stand_in))
    run = train("--algo dual_ppo --env assistive_gym/ScratchItchJacoHuman-v0 -n 1 --eval-freq -1 -params n_epochs:1")
    results = scores(run, capsys)
    assert (results["timesteps"], results["train_episodes"], results["success_rate"]) == (32 * 200, 32, 1)
    assert results["agent_rewards"] == {"robot": 200, "human": 200}
    assert results["episode_stats"] == {"task_success": 1, "mean_force_on_human": 100.5}
    agents = load(run / "assistive_gym-ScratchItchJacoHuman-v0").policy.agents
    assert [(each.observation_space.shape, each.action_space.shape) for each in agents.values()] == [
        ((3,), (2,)),
        ((2,), (1,)),
    ]


def test_a_seed_reaches_the_generator_that_assistive_gyms_world_builder_kept():
    class Built(FlatStandIn):
        def __init__(self):
            super().__init__()
            self.seed(1001)
            self.builders_random = self.np_random

        def reset(self):
            return super().reset() + self.builders_random.normal()

    env = AssistiveGymEnv(Built())
    assert_same(env.reset(seed=3), env.reset(seed=3))


def arm_poses(action, **kwargs):
    env = gym.make("sb3_ext/ScratchAssistPeople-v0", **{"tremor": 0, "reach": np.inf, "unwillingness": 0, **kwargs})
    poses = [env.reset(seed=0)[0][32:37]]
    poses += [env.step(np.float32([0] * 5 + action))[0][32:37] for _ in range(60)]
    return np.array(poses), env.unwrapped.person


def test_a_person_without_traits_is_the_usual_one():
    env = gym.make("sb3_ext/ScratchAssist-v0")
    env.reset(seed=0)
    usual = [env.step(np.float32([0] * 8 + [0.3, -0.3]))[0][32:37] for _ in range(60)]
    assert_same(arm_poses([0, 0, 0, 0.3, -0.3])[0][1:], np.array(usual))


def test_each_trait_changes_how_the_arm_obeys():
    twist = [0, 0, 0, 0, 1]
    free, _ = arm_poses(twist)
    assert free[-1, 4] > 1.3
    stiff, _ = arm_poses(twist, reach=0.2)
    assert stiff[-1, 4] - stiff[0, 4] == pytest.approx(0.2, abs=0.02)
    unwilling, person = arm_poses(twist, unwillingness=1)
    assert unwilling[-1, 4] == pytest.approx(person.preferred_pose[4], abs=0.02)
    shaking, person = arm_poses([0] * 5, tremor=0.08)
    spectrum = np.abs(np.fft.rfft(np.diff(shaking[:, 4])))
    assert np.fft.rfftfreq(60, 0.05)[spectrum.argmax()] == pytest.approx(person.tremor_hertz, abs=0.34)
    assert np.ptp(shaking[20:, 4]) > 0.03


def test_people_are_new_in_each_episode_unless_one_is_named():
    def people(**kwargs):
        env = gym.make("sb3_ext/ScratchAssistPeople-v0", **kwargs).unwrapped
        return [env.reset(seed=seed) and env.person[:4] for seed in range(40)]

    assert len(set(people(person=3))) == 1
    assert len({(tremor > 0, reach < np.inf, share > 0) for tremor, _, reach, share in people()}) == 8
    with pytest.raises(ValueError, match="unwillingness must be"):
        people(unwillingness=2)


def test_a_robot_trains_with_a_population_and_meets_strangers(capsys):
    small = "--algo dual_ppo --env sb3_ext/ScratchAssistPeople-v0 --eval-freq -1 -params n_envs:1 n_steps:20 batch_size:20"
    pairs = [train(f"{small} -n 120 --save-freq 20 --env-kwargs person:{number}") for number in (1, 2)]
    robot = train(f"{small} -n 20 --pool human {pairs[0]} --pool human {pairs[1]}/rl_model_40_steps.zip")
    members = yaml.safe_load(next(robot.glob("*/config.yml")).read_text())["partners"]["human"]
    stages = ["rl_model_20_steps", "rl_model_60_steps", "sb3_ext-ScratchAssistPeople-v0", "rl_model_40_steps"]
    assert [Path(member).stem for member in members] == stages

    capsys.readouterr()
    flags = ["crossplay", str(robot), str(pairs[0]), "--with", str(pairs[1]), "--episodes", "1"]
    assert main([*flags, "--json", "-o", "map.png", "--draw", "peak_force_on_human"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert (results["agent"], results["with"]) == ("robot", [str(pairs[1])])
    assert np.shape(results["success_rate"]) == np.shape(results["episode_stats"]["mean_force_on_human"]) == (2, 1)
    assert Path("map.png").stat().st_size > 1000
    assert main([*flags, "-o", "map.png", "--draw", "sucess_rate"]) == 2
    printed = capsys.readouterr()
    assert "mean_force_on_human" in printed.out and "'success_rate'" in printed.err

    for pool, message in ((["human", robot], "no checkpoints from early"), ([pairs[0]], "an agent's name and then")):
        assert main(["train", *small.split(), "--pool", *map(str, pool)]) == 2
        assert message in capsys.readouterr().err
