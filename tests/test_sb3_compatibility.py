"""Our PPO and A2C compute what SB3's do, and code written for SB3 does not notice the swap."""

import copy
import inspect
import pickle
import warnings

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common import callbacks, env_util
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_ext import A2C, DDPG, DQN, PPO, DualA2C, DualPPO, make_vec_env
from tests.envs import TWO_AGENTS, Clock, NoiseEnv, box
from tests.helpers import OnStep, Rows, assert_same, collect, weights

MIXED_DICT = spaces.Dict(
    {"b": box(2, 2), "a": spaces.Discrete(3), "c": spaces.MultiDiscrete([2, 3]), "d": spaces.MultiBinary(2)}
)
SPACES = {
    "box": (box(4), box(2)),
    "discrete": (spaces.Discrete(5), spaces.Discrete(3)),
    "multi-discrete": (spaces.MultiDiscrete([2, 4]), spaces.MultiDiscrete([3, 2])),
    "multi-binary": (spaces.MultiBinary(3), spaces.MultiBinary(3)),
    "dict": (MIXED_DICT, box(2, 3)),
}
OPTIONS = [
    (PPO, {"batch_size": 16, "n_epochs": 4, "learning_rate": 3e-3}),
    (PPO, {"batch_size": 20, "n_epochs": 3, "clip_range_vf": 0.05, "ent_coef": 0.1, "normalize_advantage": False}),
    (PPO, {"batch_size": 16, "target_kl": 1e-3, "learning_rate": 3e-3, "policy_kwargs": {"activation_fn": th.nn.ReLU}}),
    (PPO, {"batch_size": 48, "policy_kwargs": {"net_arch": {"pi": [], "vf": [7, 5, 3]}, "activation_fn": th.nn.LeakyReLU}}),
    (A2C, {}),
    (A2C, {"use_rms_prop": False, "normalize_advantage": True, "ent_coef": 0.1, "gae_lambda": 0.9}),
]


def stock_twin(cls, observation_space, action_space, backend, **kwargs):
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"

    def build(cls, **more):
        env = env_util.make_vec_env(lambda: NoiseEnv(copy.deepcopy(observation_space), action_space), 3)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You have specified a mini-batch size")
            return cls(policy, env, n_steps=16, seed=0, device="cpu", **copy.deepcopy(kwargs), **more)

    return build(cls, backend=backend), build(getattr(sb3, cls.__name__))


@pytest.mark.parametrize(("cls", "options"), OPTIONS)
@pytest.mark.parametrize("kind", SPACES)
def test_updates_match_stock_from_the_same_weights_and_buffer(kind, cls, options, backend):
    ours, stock = stock_twin(cls, *SPACES[kind], backend, **options)
    ours._setup_learn(1)
    for round_ in range(2):  # The second starts from an optimiser with a history.
        before = weights(stock)
        ours.rollout_buffer = copy.deepcopy(collect(stock))
        for model in (ours, stock):
            np.random.seed(round_)
            model.train()
        assert np.abs(weights(stock) - before).max() > 1e-4
        np.testing.assert_allclose(weights(ours), weights(stock), rtol=0, atol=1e-5)
        assert ours.logger.name_to_value == pytest.approx(stock.logger.name_to_value, rel=1e-3, abs=1e-5)
        for own, expected in zip(ours.policy.optimizer.state.values(), stock.policy.optimizer.state.values(), strict=True):
            th.testing.assert_close(own, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("kind", SPACES)
def test_rollouts_hold_what_stock_computes_for_the_same_actions(kind, backend):
    ours, stock = stock_twin(PPO, *SPACES[kind], backend)
    buffer = collect(ours)
    actions = iter(buffer.actions)

    def replay(obs):
        action = th.as_tensor(next(actions))
        values, log_probs, _ = stock.policy.evaluate_actions(obs, action[:, 0] if kind == "discrete" else action.float())
        return action.reshape(-1, *stock.action_space.shape), values, log_probs

    stock.policy.forward = replay
    expected = collect(stock)
    assert_same(buffer.observations, expected.observations)
    for column in ("episode_starts", "rewards", "values", "log_probs", "advantages", "returns"):
        np.testing.assert_allclose(getattr(buffer, column), getattr(expected, column), rtol=0, atol=1e-5, err_msg=column)


@pytest.mark.parametrize("options", [{}, {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": {"squash_output": True}}])
@pytest.mark.parametrize("cls", [PPO, A2C])
def test_the_torch_back_end_follows_stock_through_a_whole_run(cls, options):
    def train(cls, **more):
        env = VecNormalize(env_util.make_vec_env("Pendulum-v1", 2))
        schedule = LinearSchedule(1e-3, 0, 1)
        return cls("MlpPolicy", env, schedule, n_steps=128, seed=0, device="cpu", **copy.deepcopy(options), **more).learn(768)

    np.testing.assert_allclose(weights(train(cls, backend="torch")), weights(train(getattr(sb3, cls.__name__))), atol=1e-5)


@pytest.mark.parametrize("cls", [PPO, A2C, DQN, DDPG])
def test_constructor_is_stocks_with_keyword_only_additions(cls):
    ours, stock = (inspect.signature(each).parameters for each in (cls, getattr(sb3, cls.__name__)))
    positional = [(name, each.default) for name, each in ours.items() if each.kind is not each.KEYWORD_ONLY]
    assert positional == [(name, each.default) for name, each in stock.items()]
    model = cls("MlpPolicy", "Pendulum-v1" if cls is DDPG else "CartPole-v1", policy_kwargs=(policy_kwargs := {}))
    assert isinstance(model, getattr(sb3, cls.__name__))
    assert type(model.policy) is getattr(sb3, cls.__name__).policy_aliases["MlpPolicy"]
    assert policy_kwargs == {}


def test_private_sb3_methods_have_the_signatures_that_we_rely_on():
    expected = {
        BaseAlgorithm._setup_model: "self",
        BaseAlgorithm._setup_lr_schedule: "self",
        BaseAlgorithm._setup_learn: "self total_timesteps callback reset_num_timesteps tb_log_name progress_bar",
        BaseAlgorithm._update_learning_rate: "self optimizers",
        BaseAlgorithm._update_info_buffer: "self infos dones",
        BaseAlgorithm._update_current_progress_remaining: "self num_timesteps total_timesteps",
        BaseAlgorithm._excluded_save_params: "self",
        BaseAlgorithm._get_policy_from_name: "self policy_name",
        sb3.DQN._on_step: "self",
        sb3.DQN._sample_action: "self learning_starts action_noise n_envs",
        sb3.DQN._store_transition: "self replay_buffer buffer_action new_obs reward dones infos",
        RolloutBuffer._normalize_obs: "obs env",
        RolloutBuffer._normalize_reward: "reward env",
        VecEnv._reset_seeds: "self",
        _patch_env: "env",
        RolloutBuffer._get_samples: "self batch_inds env",
        ActorCriticPolicy._predict: "self observation deterministic",
        ActorCriticPolicy._get_constructor_parameters: "self",
    }
    assert {method: " ".join(inspect.signature(method).parameters) for method in expected} == expected


@pytest.mark.parametrize("cls", [PPO, A2C])
def test_log_keys_and_schedules_are_stocks(cls, backend):
    options = {"clip_range": LinearSchedule(0.3, 0, 1), "clip_range_vf": LinearSchedule(1, 0, 1), "batch_size": 16}
    options = options if cls is PPO else {}
    models = stock_twin(cls, box(4), box(2), backend, learning_rate=LinearSchedule(1e-2, 0, 1), **options)
    ours, stock = logs = [Rows(model) for model in models]
    for model in models:
        model.learn(48 * 4, log_interval=1)
    added = {"rollout/ep_rew_median", "rollout/ep_rew_min"}
    assert [set(row) for row in ours.rows] == [set(row) | added for row in stock.rows]
    for key in ("train/learning_rate", "train/clip_range", "train/clip_range_vf", "train/n_updates", "time/iterations"):
        assert len({tuple(row.get(key) for row in log.rows) for log in logs}) == 1
    assert np.isclose(models[0].policy.optimizer.param_groups[0]["lr"], 0.0)


def test_callbacks_see_stocks_locals_in_fresh_arrays(backend):
    names = ["actions", "clipped_actions", "values", "log_probs", "obs_tensor", "new_obs", "rewards", "dones"]
    seen = {}
    for model in stock_twin(PPO, box(4), box(2), backend, batch_size=16):
        steps = seen[type(model)] = []
        buffer = collect(model, OnStep(lambda callback, steps=steps: steps.append(dict(callback.locals))))
        assert [step["n_steps"] for step in steps] == list(range(16))
        assert all(step["self"] is model and step["rollout_buffer"] is buffer and step["env"] is model.env for step in steps)
        np.testing.assert_array_equal([step["actions"] for step in steps], buffer.actions)
        np.testing.assert_array_equal([step["values"][:, 0] for step in steps], buffer.values)
        np.testing.assert_array_equal([step["log_probs"] for step in steps], buffer.log_probs)
        np.testing.assert_array_equal([step["obs_tensor"] for step in steps], buffer.observations)
    ours, stock = ([(type(x := steps[0][name]), x.shape, x.dtype) for name in names] for steps in seen.values())
    assert ours == stock


def test_a_callback_may_compute_the_advantages_again_from_its_locals(backend):
    class Recompute(OnStep):
        def _on_rollout_end(self):
            buffer = self.locals["rollout_buffer"]
            before = buffer.advantages.copy()
            buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])
            self.change = np.abs(buffer.advantages - before).max()

    collect(stock_twin(PPO, box(4), box(2), backend, batch_size=16)[0], callback := Recompute())
    assert callback.change < 1e-5
    assert callback.locals["n_steps"] == 16


def test_a_trained_model_can_be_pickled():
    model = A2C("MlpPolicy", Clock()).learn(10)
    twin = pickle.loads(pickle.dumps(model))
    for each in (model, twin):
        np.random.seed(0)
        each.learn(10, reset_num_timesteps=False)
    assert_same(weights(twin), weights(model))


def test_set_env_does_not_reseed_the_env():
    envs = [NoiseEnv(), NoiseEnv()]
    for env in envs:
        env.reset(seed=1)
    model = A2C("MlpPolicy", NoiseEnv())
    model.set_env(envs[0])
    assert_same(model.env.reset()[0], envs[1].reset()[0])


def test_a_callback_may_edit_the_rewards(backend):
    model = PPO("MlpPolicy", Clock(terminates=True), n_steps=64, backend=backend)
    buffer = collect(model, OnStep(lambda callback: callback.locals["rewards"].fill(9)))
    assert (buffer.rewards == 9).all()


@pytest.mark.parametrize(("cls", "kwargs"), [(PPO, {}), (A2C, {}), (DualPPO, {"agents": TWO_AGENTS})])
def test_adding_a_callback_never_changes_training(cls, kwargs, backend):
    def train(callback):
        return cls("MlpPolicy", make_vec_env(NoiseEnv, 2), n_steps=32, seed=0, backend=backend, **kwargs).learn(128, callback)

    assert_same(weights(train(None)), weights(train(OnStep())))


@pytest.mark.parametrize(("cls", "kwargs"), [(PPO, {}), (DualA2C, {"agents": TWO_AGENTS})])
def test_stock_callbacks_and_the_progress_bar_work(cls, kwargs, backend, tmp_path, capsys):
    env, eval_env = (make_vec_env(Clock, 2, normalize=True) for _ in range(2))
    model = cls("MlpPolicy", env, n_steps=32, backend=backend, **kwargs)
    log = Rows(model)
    evaluation = callbacks.EvalCallback(eval_env, eval_freq=20, best_model_save_path=str(tmp_path), verbose=0)
    stock_callbacks = [
        evaluation,
        callbacks.CheckpointCallback(40, str(tmp_path), save_vecnormalize=True),
        callbacks.StopTrainingOnMaxEpisodes(10),
        callbacks.LogEveryNTimesteps(30),
    ]
    model.learn(1000, stock_callbacks, log_interval=None, progress_bar=True)
    assert model.num_timesteps == 100
    assert evaluation.best_mean_reward == 5
    assert [row["time/total_timesteps"] for row in log.rows] == [30, 40, 60, 80, 90]
    assert {path.name for path in tmp_path.iterdir()} == {
        "best_model.zip",
        "rl_model_80_steps.zip",
        "rl_model_vecnormalize_80_steps.pkl",
    }
    assert cls.load(tmp_path / "rl_model_80_steps").num_timesteps == 80
    assert "100/1,000" in "".join(capsys.readouterr())


def test_subprocess_envs_train_as_envs_in_this_process_do():
    def train(vec_env_cls, backend):
        env = make_vec_env("mpe2/simple_speaker_listener_v4", 2, normalize=True, vec_env_cls=vec_env_cls)
        model = DualPPO("MlpPolicy", env, n_steps=32, n_epochs=1, seed=0, backend=backend).learn(128)
        env.close()
        return weights(model)

    for backend in ("tuned", "torch"):
        assert_same(train(SubprocVecEnv, backend), train(None, backend))


def test_stocks_errors_keep_their_type_and_wording():
    with pytest.raises(AssertionError, match="`batch_size` must be greater than 1"):
        PPO("MlpPolicy", "CartPole-v1", batch_size=1)
    with pytest.raises(ValueError, match="You must use `MultiInputPolicy`"):
        PPO("MlpPolicy", NoiseEnv(MIXED_DICT))
    with pytest.raises(ValueError, match="Policy Mlp unknown"):
        DualPPO("Mlp", NoiseEnv(), agents=TWO_AGENTS)
