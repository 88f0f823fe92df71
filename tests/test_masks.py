"""Action masks hold wherever an action is chosen or scored."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_ext import A2C, ACKTR, DQN, PPO, DualA2C, DualACKTR, DualPPO, evaluate, load, make_vec_env, raw_policy
from sb3_ext.envs import PettingZooEnv
from sb3_ext.spaces.masks import STORED_MASKS
from tests.games import Masked, MaskedTeam
from tests.helpers import collect, weights
from tests.test_resume import assert_resumes_exactly

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOURCES = ["method", "observation", "info"]
SMALL_PPO = {"n_steps": 16, "batch_size": 16, "n_epochs": 2}
SMALL_DQN = {"learning_starts": 16, "buffer_size": 256, "batch_size": 8, "target_update_interval": 16}
SMALL = {PPO: SMALL_PPO, DualPPO: SMALL_PPO, DQN: SMALL_DQN}


def envs(source="method", action_space=None, **options):
    return make_vec_env(partial(Masked, source, action_space), n_envs=2, seed=0, **options)


def masked_model(algorithm, env, policy=None, **options):
    policy = policy or ("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy")
    return algorithm(policy, env, seed=0, **{"action_masks": True, **SMALL.get(algorithm, {"n_steps": 8}), **options})


def assert_plays_legally(model, build_env):
    """The envs fail on an illegal action."""
    before = weights(model)
    model.learn(96)
    assert not np.array_equal(weights(model), before)
    for deterministic in (True, False):
        assert len(evaluate(model, build_env, 4, seed=0, deterministic=deterministic).episode_rewards) == 4


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("algorithm", [PPO, A2C, ACKTR, DQN])
def test_no_action_is_illegal(algorithm, source, backend):
    model = masked_model(algorithm, envs(source), backend=backend)
    assert_plays_legally(model, partial(Masked, source))
    assert model.active_backend == backend


@pytest.mark.parametrize(
    ("algorithm", "options", "env_options"),
    [
        (PPO, {"policy": "MlpLstmPolicy"}, {}),
        (A2C, {"policy": "MlpGruPolicy"}, {"source": "info"}),
        (PPO, {}, {"source": "observation", "normalize": True}),
        (PPO, {}, {"source": "info", "n_workers": 2}),
        (PPO, {}, {"action_space": spaces.Discrete(4, start=-2)}),
        (PPO, {}, {"action_space": spaces.MultiDiscrete([3, 4])}),
        (ACKTR, {}, {"action_space": spaces.MultiBinary(3)}),
        (DQN, {"double_q": True, "dueling": True, "n_steps": 3, "prioritized_replay": True}, {}),
        (DQN, {"param_noise": True}, {"source": "observation", "normalize": True}),
    ],
)
def test_masks_hold_with_other_options(algorithm, options, env_options):
    env = envs(**env_options)
    build = partial(Masked, env_options.get("source", "method"), env_options.get("action_space"))
    assert_plays_legally(masked_model(algorithm, env, **options), build)
    env.close()


def test_of_stacked_masks_the_newest_holds():
    model = masked_model(PPO, VecFrameStack(envs("observation"), 3))
    assert_plays_legally(model, partial(Masked, "observation"))


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode)[:2])
@pytest.mark.parametrize("source", SOURCES)
def test_masks_of_a_vector_env_hold(source, mode):
    def build():
        return gym.vector.SyncVectorEnv([partial(Masked, source)] * 3, autoreset_mode=mode)

    model = masked_model(PPO, build()).learn(192)
    assert len(evaluate(model, build(), 6, seed=0).episode_rewards) == 6


@pytest.mark.parametrize("source", ["observation", "info"])
@pytest.mark.parametrize("algorithm", [DualPPO, DualA2C, DualACKTR])
def test_pettingzoos_masks_are_obeyed_by_default(algorithm, source, backend):
    build = partial(MaskedTeam, source)
    model = masked_model(algorithm, make_vec_env(build, n_envs=2), "MlpPolicy", action_masks=None, backend=backend)
    assert_plays_legally(model, build)


@pytest.mark.parametrize(
    ("options", "action_spaces"),
    [
        ({"shared_weights": {"all": ["a", "b"]}, "central_critic": True}, None),
        ({"sequential_updates": True}, None),
        ({"policy": "MlpLstmPolicy"}, None),
        ({}, {"a": spaces.MultiDiscrete([2, 3]), "b": spaces.Discrete(3, start=1)}),
    ],
)
@pytest.mark.parametrize("source", ["observation", "info"])
def test_a_teams_masks_hold_with_other_options(source, options, action_spaces):
    build = partial(MaskedTeam, source, action_spaces)
    env = make_vec_env(build, n_envs=2, normalize=True)
    assert_plays_legally(masked_model(DualPPO, env, **{"policy": "MlpPolicy", **options}), build)


def test_no_illegal_move_in_100000():
    env = make_vec_env(Masked, n_envs=50, seed=0)
    model = PPO("MlpPolicy", env, n_steps=500, batch_size=5000, n_epochs=2, learning_rate=0.05, action_masks=True, seed=0)
    assert model.learn(100_000).num_timesteps == 100_000


@pytest.mark.parametrize("action_space", [spaces.Discrete(5), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3)], ids=str)
def test_an_update_equals_that_of_maskable_ppo(action_space, backend):
    settings = {"n_steps": 32, "batch_size": 64, "n_epochs": 3, "ent_coef": 0.1, "learning_rate": 0.01}
    ours = masked_model(PPO, envs("method", action_space), backend=backend, **settings)
    theirs = MaskablePPO("MlpPolicy", envs("method", action_space), **settings)
    theirs._setup_learn(64)
    their_weights = ours.policy.state_dict()
    if isinstance(action_space, spaces.MultiBinary):  # They have two logits for each bit, and we have their difference.
        their_weights |= {
            name: th.stack([th.zeros_like(own), own], dim=1).flatten(0, 1)
            for name, own in their_weights.items()
            if name.startswith("action_net")
        }
    theirs.policy.load_state_dict(their_weights)

    rollout = collect(ours)
    (obs,) = (rows for key, rows in rollout.observations.items() if key != STORED_MASKS)
    masks = rollout.observations[STORED_MASKS]
    actions = th.as_tensor(rollout.actions.reshape(64, *action_space.shape))
    with th.no_grad():
        _, log_probs, _ = theirs.policy.evaluate_actions(th.as_tensor(obs.reshape(64, 3)), actions, masks.reshape(64, -1))
    np.testing.assert_allclose(rollout.log_probs.ravel(), log_probs, atol=1e-5)
    if isinstance(action_space, spaces.MultiBinary):  # Adam moves two logits twice as far as one.
        return

    stored = theirs.rollout_buffer
    stored.observations[...] = obs
    stored.action_masks[...] = masks
    for column in ("actions", "values", "log_probs", "advantages", "returns"):
        getattr(stored, column)[...] = getattr(rollout, column)
    stored.full = True
    ours.train()
    theirs.train()
    for name, expected in theirs.policy.state_dict().items():
        np.testing.assert_allclose(ours.policy.state_dict()[name], expected, atol=2e-4, err_msg=name)
    assert ours.logger.name_to_value["train/entropy_loss"] == pytest.approx(
        theirs.logger.name_to_value["train/entropy_loss"], abs=1e-4
    )


class NeverTheLast(Masked):
    def observe(self):
        obs, info = super().observe()
        self.mask[0] = 1
        self.mask[-1] = 0
        return obs, info


def test_the_fisher_matrix_knows_nothing_of_an_action_that_is_never_legal(backend):
    """A natural gradient would leak into that action's weights, if the Fisher matrix tied it to the others."""
    model = masked_model(ACKTR, make_vec_env(NeverTheLast, n_envs=2, seed=0), backend=backend)
    before = model.policy.action_net.weight.detach().clone()
    model.learn(640)
    moved = (model.policy.action_net.weight.detach() - before).abs().amax(dim=1)
    assert moved[-1] < 1e-4 * moved[:-1].min()


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("double_q", [False, True])
def test_q_targets_take_the_best_legal_action(double_q, n_steps, backend):
    model = masked_model(DQN, envs("observation"), backend=backend, double_q=double_q, n_steps=n_steps, batch_size=64)
    model.learn(100)
    with th.no_grad():
        model.q_net_target.q_net[-1].bias += th.arange(5.0)
    samples = model.replay_buffer.sample(64)
    legal = samples.next_observations["action_mask"] == 1
    with th.no_grad():
        next_values = model.q_net_target(samples.next_observations)
        chooser = model.q_net(samples.next_observations) if double_q else next_values
        best = next_values.gather(1, th.where(legal, chooser, -th.inf).argmax(1, keepdim=True))
        discounts = model.gamma if samples.discounts is None else samples.discounts
        targets = samples.rewards + (1 - samples.dones) * discounts * best
        expected = th.nn.functional.smooth_l1_loss(
            model.q_net(samples.observations).gather(1, samples.actions.long()), targets
        )
    model.replay_buffer.sample = lambda *_, **__: samples
    model.train(1, 64)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_saved_model_predicts_with_masks(algorithm, tmp_path):
    masked_model(algorithm, envs()).learn(32).save(tmp_path / "model")
    model = load(tmp_path / "model.zip")
    obs = np.zeros((5, 3), np.float32)
    for policy in (model, raw_policy(tmp_path / "model.zip")):
        for deterministic in (True, False):
            assert policy.predict(obs, deterministic=deterministic, action_masks=np.eye(5))[0].tolist() == [0, 1, 2, 3, 4]
        assert policy.predict(obs[0], action_masks=[0, 0, 1, 0, 0])[0] == 2
        with pytest.warns(UserWarning, match="trained with action masks"):
            policy.predict(obs)
    stock = getattr(sb3, algorithm.__name__).load(tmp_path / "model.zip")
    np.testing.assert_array_equal(weights(stock), weights(model))


def test_an_agent_finds_the_mask_in_its_own_observation():
    model = masked_model(DualPPO, make_vec_env(MaskedTeam), "MlpPolicy")
    for legal in range(4):
        obs = {"observation": np.zeros(3, np.float32), "action_mask": np.eye(4, dtype=np.int8)[legal]}
        assert raw_policy(model, agent="b").predict(obs)[0] == legal


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_masked_run_resumes_exactly(algorithm, source, tmp_path):
    options = {"save_replay_buffer": True} if algorithm is DQN else {}
    assert_resumes_exactly(tmp_path, partial(envs, source), partial(masked_model, algorithm), **options)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_masks_that_go_unused_give_a_warning_unless_that_is_meant(algorithm, source):
    with pytest.warns(UserWarning, match="Pass action_masks=True"):
        masked_model(algorithm, envs(source), action_masks=None).learn(0)
    masked_model(algorithm, envs(source), action_masks=False).learn(0)


class Spoilt(Masked):
    def __init__(self, mask):
        super().__init__()
        self.action_masks = lambda: mask


@pytest.mark.parametrize("algorithm", [PPO, DQN])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(Spoilt, np.ones(4)), r"shape \(4,\).* needs 5 flags"),
        (partial(Spoilt, np.zeros(5)), "allows the policy nothing"),
        (partial(gym.make, "CartPole-v1"), "offers no masks"),
    ],
)
def test_bad_masks_are_refused(algorithm, build, message):
    with pytest.raises(ValueError, match=message):
        masked_model(algorithm, DummyVecEnv([build])).learn(32)


def test_masks_on_continuous_actions_are_refused():
    with pytest.raises(ValueError, match="need discrete actions"):
        PPO("MlpPolicy", "Pendulum-v1", action_masks=True)


@pytest.mark.parametrize(("mask", "message"), [(np.ones(3), "agent 'b' has 3 flags"), (np.zeros(4), "agent 'b' nothing")])
def test_a_bad_mask_names_its_agent(mask, message):
    def build():
        game = MaskedTeam("info")
        game.parts["b"].observe = lambda: (np.zeros(3, np.float32), {"action_mask": mask})
        return game

    with pytest.raises(ValueError, match=message):
        DualPPO("MlpPolicy", make_vec_env(build), **SMALL_PPO).learn(16)


def test_a_mask_on_an_agents_continuous_actions_names_it():
    game = MaskedTeam("observation")
    game.parts["b"].action_space = spaces.Box(-1, 1, (4,))
    with pytest.raises(ValueError, match=r"need discrete actions, but agent 'b'"):
        DualPPO("MlpPolicy", game)


def test_masks_that_only_appear_after_the_reset_give_a_warning():
    game = MaskedTeam("info")
    first_observations = game.reset()[0]
    game.reset = lambda **_: (first_observations, {"a": {}, "b": {}})
    env = PettingZooEnv(game)
    env.reset()
    with pytest.warns(UserWarning, match="action mask in its info, which is ignored"):
        env.step(np.array([part.mask.argmax() for part in game.parts.values()]))
