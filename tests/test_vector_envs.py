"""Gymnasium's vector envs. The oracles are the same envs in SB3's DummyVecEnv, and the script that they follow."""

import gc
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

import sb3_ext
from sb3_ext import PPO, DualPPO, evaluate, load, make_vec_env, record, resume
from sb3_ext.callbacks import CheckpointCallback, EpisodeStatsCallback, EvalCallback
from sb3_ext.cli import main
from sb3_ext.envs import GymnasiumVecEnv
from sb3_ext.zoo.analysis.curves import training_curve
from tests.helpers import OnStep, Rows, assert_same, collect, log_rows, value_of, weights
from tests.ranks import on_ranks
from tests.test_cli import in_empty_folder, scores, train  # noqa: F401
from tests.vector_envs import MODES, Script, Scripts, is_cut, length_of, reward_of

NEXT_STEP, SAME_STEP, DISABLED = MODES
N_ENVS = 5
SMALL = {"n_steps": 16, "batch_size": 40, "n_epochs": 1, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
AGENTS = {"a": {"obs": "0:3", "action": "0:1"}, "b": {"obs": "0:3", "action": "1:2", "reward": "own"}}


def singles(**kwargs):
    return [partial(Script, index, **kwargs) for index in range(N_ENVS)]


def dummy(builders):
    return DummyVecEnv([lambda build=build: Monitor(build()) for build in builders])


def assert_steps_alike(ours, oracle, n_steps=25, keys=("time", "is_success")):
    for env in (ours, oracle):
        env.seed(3)
    assert_same(ours.reset(), oracle.reset())
    oracle.action_space.seed(0)
    n_ends = 0
    for _ in range(n_steps):
        actions = np.array([oracle.action_space.sample() for _ in range(oracle.num_envs)])
        *own, own_infos = ours.step(actions)
        *expected, infos = oracle.step(actions)
        assert_same(own, expected)
        for env, (own_info, info) in enumerate(zip(own_infos, infos, strict=True)):
            for key in (*keys, "TimeLimit.truncated", "terminal_observation"):
                assert_same(own_info.get(key), info.get(key))
            assert ("episode" in own_info) == ("episode" in info)
            if "episode" in info:
                n_ends += 1
                assert [own_info["episode"][key] for key in "rl"] == [info["episode"][key] for key in "rl"]
                assert ours.reset_infos[env].get("began") == oracle.reset_infos[env].get("began")
    assert n_ends


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_sync_vector_env_steps_as_a_dummy_vec_env(mode, as_dict):
    builders = singles(as_dict=as_dict)
    assert_steps_alike(GymnasiumVecEnv(SyncVectorEnv(builders, copy=False, autoreset_mode=mode)), dummy(builders))


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("torch", [False, True])
@pytest.mark.parametrize("mode", [SAME_STEP, DISABLED])
def test_so_does_a_simulator_that_overwrites_its_arrays(mode, torch, as_dict):
    assert_steps_alike(GymnasiumVecEnv(Scripts(N_ENVS, mode, torch, as_dict)), dummy(singles(as_dict=as_dict)))


def test_so_do_seeded_envs_in_processes_under_wrappers():
    builders = [partial(gym.make, "CartPole-v1", max_episode_steps=14)] * 2
    env = GymnasiumVecEnv(wrappers.DictInfoToList(wrappers.FlattenObservation(AsyncVectorEnv(builders, context="fork"))))
    assert not env.has_attr("agent_specs")
    env.set_attr("gravity", 9.8)
    assert env.get_attr("gravity") == [9.8, 9.8]
    assert_steps_alike(env, dummy(builders), 40)
    env.close()


def test_cartpole_takes_no_reset_step_and_draws_its_own_first_observations():
    env = make_vec_env("CartPole-v1", 1, seed=5, vec_env_cls=GymnasiumVecEnv, env_kwargs={"max_episode_steps": 10})
    own = gym.make_vec("CartPole-v1", 1, max_episode_steps=10)
    assert_same(env.reset(), own.reset(seed=5)[0])
    ends = set()
    for actions in np.random.default_rng(0).choice(2, (80, 1), p=[0.1, 0.9]):
        obs, _, dones, infos = env.step(actions)
        expected, _, terminated, truncated, _ = own.step(actions)
        assert dones[0] == (terminated[0] or truncated[0])
        if dones[0]:
            ends.add(infos[0]["TimeLimit.truncated"])
            assert_same(infos[0]["terminal_observation"], expected[0])
            expected = own.step(actions)[0]
        assert_same(obs, expected)
    assert ends == {False, True}
    assert env.render().shape == (400, 600, 3)


def test_ale_gives_the_same_steps_in_both_its_modes_and_counts_the_unclipped_score():
    ale_py = pytest.importorskip("ale_py")
    gym.register_envs(ale_py)
    kwargs = {"max_num_frames_per_episode": 400, "num_threads": 1, "repeat_action_probability": 0.0}
    next_step = gym.make_vec("ALE/SpaceInvaders-v5", 2, reward_clipping=False, **kwargs)
    same_step = make_vec_env("ALE/SpaceInvaders-v5", 2, vec_env_cls=GymnasiumVecEnv, env_kwargs=kwargs)
    envs = [GymnasiumVecEnv(next_step), same_step]  # By now ALE's shared metadata names the other one's mode.
    for env in envs:
        env.seed(2**32 - 1)
        env.reset()
    total, episodes = 0.0, []
    for _ in range(105):
        (obs, raw, dones, infos), (other_obs, clipped, other_dones, others) = (env.step(np.ones(2)) for env in envs)
        assert_same([obs, raw.clip(-1, 1), dones], [other_obs, clipped, other_dones])
        total += raw[0] * (not episodes)
        if dones[0]:
            assert_same(infos[0]["terminal_observation"], others[0]["terminal_observation"])
            assert others[0]["TimeLimit.truncated"]
            episodes.append(others[0]["episode"]["r"])
    assert episodes == [total]
    assert total >= 5


@pytest.mark.parametrize("algorithm", [PPO, sb3.PPO])
def test_training_gives_the_weights_of_a_dummy_vec_env(algorithm):
    env = Scripts(N_ENVS, DISABLED, torch=True)
    models = [algorithm("MlpPolicy", each, **SMALL).learn(160) for each in (GymnasiumVecEnv(env), dummy(singles()))]
    assert_same(*map(weights, models))
    assert_same(*(list(model.ep_success_buffer) for model in models))


def test_the_normaliser_gives_what_it_gives_on_single_envs():
    indices = iter(range(N_ENVS))
    oracle = make_vec_env(lambda: Script(next(indices), as_dict=True), N_ENVS, normalize=True)
    assert_steps_alike(make_vec_env(lambda: Scripts(N_ENVS, SAME_STEP, as_dict=True), normalize=True), oracle)


# Where a reset takes a step.


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
def test_returns_follow_the_script_and_no_reset_step_is_learned_from(policy, backend):
    arguments = {**SMALL, "batch_size": 16, "gamma": 0.9, "gae_lambda": 1.0}
    model = PPO(policy, Scripts(torch=True), backend=backend if policy == "MlpPolicy" else "torch", **arguments)
    buffer = collect(model)
    env, episode, time = np.moveaxis(buffer.observations, -1, 0)
    is_real = time < length_of(env, episode)
    assert_same(model._collector.learners[0].rows(), np.flatnonzero(is_real.T))
    assert_same(buffer.episode_starts[is_real], time[is_real] == 0)
    for step, column in np.argwhere(is_real & (np.arange(16)[:, None] + length_of(env, episode) - time <= 16)):
        number, now = episode[step, column], int(time[step, column])
        length = int(length_of(column, number))
        expected = sum(0.9**later * reward_of(column, now + 1 + later) for later in range(length - now))
        if is_cut(column, number):
            if policy != "MlpPolicy":
                continue
            expected += 0.9 ** (length - now) * value_of(model.policy, np.array([column, number, length], np.float32))
        assert buffer.returns[step, column] == pytest.approx(expected, rel=1e-5)
    assert 0 < is_real.mean() < 1


def test_logs_callbacks_and_statistics_count_only_real_steps(tmp_path):
    env = make_vec_env(Scripts, N_ENVS, monitor_dir=str(tmp_path), normalize=True, monitor_kwargs={"info_keywords": ("time",)})
    model = PPO("MlpPolicy", env, **SMALL)
    rows = Rows(model)
    stop = StopTrainingOnMaxEpisodes(1000)
    model.learn(80, [EpisodeStatsCallback(["l"], step_keys=["own"]), stop])
    episodes, seen, returns = [], [], []
    for index in range(N_ENVS):
        step = episode = 0
        while step <= 16:
            length = length_of(index, episode)
            seen += [(index, episode, time) for time in range(min(length, 17 - step))]
            rewards = [reward_of(index, time + 1) for time in range(min(length, 16 - step))]
            returns += [np.polyval(rewards[: count + 1], 0.99) for count in range(len(rewards))]
            if step + length <= 16:
                episodes.append((sum(rewards), length, not is_cut(index, episode), (step + length) * N_ENVS))
            step, episode = step + length + 1, episode + 1
    totals, lengths, successes, timesteps = np.transpose(episodes)
    logged = rows.rows[0]
    assert stop.n_episodes == len(episodes)
    assert logged["rollout/ep_rew_mean"] == pytest.approx(totals.mean())
    assert logged["rollout/ep_len_mean"] == logged["rollout/l/mean"] == pytest.approx(lengths.mean())
    assert logged["rollout/success_rate"] == pytest.approx(successes.mean())
    assert logged["rollout/own/mean"] == pytest.approx(-(lengths + 1).mean() / 2)
    assert sorted(load_results(str(tmp_path))["time"]) == sorted(lengths)
    assert_same(training_curve(tmp_path).steps, np.sort(timesteps))
    for moments, values in ((env.obs_rms, np.array(seen)), (env.ret_rms, np.array(returns))):
        expected = RunningMeanStd(shape=values.shape[1:])
        expected.update(values)
        assert moments.count == pytest.approx(expected.count)
        np.testing.assert_allclose([moments.mean, moments.var], [expected.mean, expected.var], rtol=1e-6)


def test_a_frame_stack_holds_only_its_own_episode():
    model = PPO("MlpPolicy", VecFrameStack(make_vec_env(Scripts), 2), **SMALL)
    stacks = collect(model).observations[model._collector.learners[0].acted].reshape(-1, 2, 3)
    assert_same(stacks[:, 0], np.where(stacks[:, 1, 2:] == 0, 0, stacks[:, 1] - [0, 0, 1]))


def test_a_team_leaves_them_out_too():
    model = DualPPO("MlpPolicy", Scripts(), agents=AGENTS, **SMALL)
    collect(model)
    for learner in model._collector.learners:
        env, episode, time = np.moveaxis(learner.buffer.observations, -1, 0)
        assert_same(learner.acted, time < length_of(env, episode))
    recent = model._collector.router.recent_returns()
    assert list(recent["a"]) == [episode["r"] for episode in model.ep_info_buffer]
    assert list(recent["b"]) == [-episode["l"] * (episode["l"] + 1) / 2 for episode in model.ep_info_buffer]
    (cell,), *_ = sb3_ext.cross_play("a", [model], [model], Scripts(), 10)
    assert cell.agent_rewards == evaluate(model, dummy(singles()), 10, seed=0).agent_rewards


@pytest.mark.parametrize("n_episodes", [2, 12])
@pytest.mark.parametrize("cap", [None, 3])
def test_evaluations_and_demonstrations_are_those_of_single_envs(n_episodes, cap):
    model = PPO("MlpPolicy", VecFrameStack(make_vec_env(Scripts, normalize=True), 2), **SMALL)
    arguments = {"n_episodes": n_episodes, "seed": 0, "max_episode_steps": cap}
    if cap is None or n_episodes < N_ENVS:  # Otherwise it depends on timing which episode follows one that was cut.
        ours, oracle = (evaluate(model, env, **arguments) for env in (Scripts, dummy(singles())))
        if n_episodes >= N_ENVS:
            ours = evaluate(model, lambda: Scripts(torch=True), **arguments)
            assert ours.success_rate == oracle.success_rate
            assert sorted(ours.episode_rewards) == sorted(oracle.episode_rewards)
        assert len(ours.episode_lengths) == n_episodes
    episodes = list(record(model, Scripts(), **arguments))
    assert len(episodes) == n_episodes
    for episode in episodes:
        env, number, _ = episode.obs[0]
        n_steps = int(min(length_of(env, number), cap or 100))
        assert_same(episode.obs, [(env, number, time) for time in range(n_steps + 1)])
        assert episode.terminal == (n_steps == length_of(env, number) and not is_cut(env, number))


def test_the_discriminator_sees_no_reset_step(monkeypatch):
    expert = record(PPO("MlpPolicy", Scripts(), **SMALL), Scripts(), 5)
    model = sb3_ext.GAIL("MlpPolicy", Scripts(), demonstrations=expert, **SMALL)
    seen = []
    monkeypatch.setattr(
        model, "_fit_discriminator", lambda pairs, fit=model._fit_discriminator: [seen.append(pairs), fit(pairs)]
    )
    collect(model)
    env, episode, time = seen[0].fetch(np.arange(seen[0].n_steps))[0].T
    assert (time < length_of(env, episode)).all()
    assert len(time) == len(model._collector.learners[0].rows()) < 80
    assert len(model._adversary.episode_returns) == len(model.ep_info_buffer)


def test_wrappers_that_keep_a_state_see_whole_steps_and_their_raw_returns_count():
    counted = wrappers.RecordEpisodeStatistics(SyncVectorEnv(singles()))
    model = PPO("MlpPolicy", wrappers.NormalizeReward(wrappers.NormalizeObservation(counted)), **SMALL).learn(80)
    assert [episode["r"] for episode in model.ep_info_buffer] == list(counted.return_queue)
    assert counted.return_queue[0] == reward_of(0, 1)


def episodes_of(env, n_steps=20):
    """The return and length in each env's infos, as stock SB3 would read them."""
    env.seed(0)
    env.reset()
    steps = [env.step(np.zeros((N_ENVS, 2)))[3] for _ in range(n_steps)]
    return [
        [(each["episode"]["r"], each["episode"]["l"]) for each in own if "episode" in each] for own in zip(*steps, strict=True)
    ]


def test_wrappers_keep_the_totals_of_the_envs_that_a_mask_does_not_reset():
    counted = wrappers.RecordEpisodeStatistics(SyncVectorEnv(singles(), autoreset_mode=DISABLED))
    scaled = wrappers.NormalizeReward(counted, gamma=1.0)
    assert episodes_of(GymnasiumVecEnv(scaled)) == episodes_of(dummy(singles()))
    assert counted.episode_returns.any()
    assert_same(scaled.accumulated_reward.tolist(), counted.episode_returns.tolist())


class RunningTotals(gym.vector.VectorWrapper):
    """It reports the episodes under way in every step, in columns and without a mask."""

    def step(self, actions):
        *results, info = self.env.step(actions)
        index, _, time = self.env.state.T[:, :, None]
        return *results, info | {"episode": {"r": time * (reward_of(index, 1) + reward_of(index, time)) / 2, "l": time}}


@pytest.mark.parametrize(
    "build",
    [
        lambda: RunningTotals(Scripts(mode=DISABLED)),
        lambda: wrappers.RecordEpisodeStatistics(SyncVectorEnv(singles(), autoreset_mode=SAME_STEP), stats_key="stats"),
        lambda: SyncVectorEnv([lambda i=i: gym.wrappers.RecordEpisodeStatistics(Script(i), 1, "x") for i in range(N_ENVS)]),
    ],
)
def test_each_episode_is_reported_once_whatever_the_env_counts_itself(build):
    assert episodes_of(GymnasiumVecEnv(build())) == episodes_of(dummy(singles()))


@pytest.mark.parametrize("monitor", [Monitor, gym.wrappers.RecordEpisodeStatistics])
def test_an_end_that_the_envs_own_monitor_does_not_see_is_no_episode(monitor):
    class Lives(gym.Wrapper):
        def step(self, action):
            obs, reward, _, _, info = self.env.step(action)
            return obs, reward, True, False, info

    env = GymnasiumVecEnv(SyncVectorEnv([lambda: Lives(monitor(Script(2)))] * N_ENVS))
    assert episodes_of(env, 3) == [[]] * N_ENVS


def test_an_env_that_never_resets_is_named():
    class Stuck(gym.vector.VectorWrapper):
        def step(self, actions):
            obs, rewards, terminated, _, info = self.env.step(actions)
            return obs, rewards, terminated, np.arange(N_ENVS) == 2, info

    with pytest.raises(ValueError, match=r"still done.*DISABLED"):
        PPO("MlpPolicy", Stuck(Scripts()), **SMALL).learn(160)


def test_a_wrapper_cannot_hide_reset_steps_in_a_list_of_its_own():
    class Listing(VecFrameStack):
        handles_reset_steps = True

        def step_wait(self):
            *results, infos = super().step_wait()
            return *results, list(infos)

    model = PPO("MlpPolicy", Listing(make_vec_env(Scripts), 1), **SMALL)
    off_policy = sb3_ext.SAC("MlpPolicy", model.env, **TINY)
    for use in (partial(model.learn, 80), partial(off_policy.learn, 20), partial(evaluate, model, model.env)):
        with pytest.raises(ValueError, match="new list of infos"):
            use()


def test_what_would_learn_from_a_reset_step_is_refused():
    with pytest.raises(ValueError, match=r"spends a step on each reset.*SAME_STEP"):
        sb3.PPO("MlpPolicy", GymnasiumVecEnv(Scripts()), **SMALL).learn(80)
    for wrapper in (VecNormalize, VecMonitor):
        with pytest.raises(ValueError, match=f"{wrapper.__name__} would take"):
            PPO("MlpPolicy", wrapper(make_vec_env(Scripts)), **SMALL).learn(80)


# Off-policy.

TINY = {"buffer_size": 5000, "batch_size": 16, "learning_starts": 60, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
HINDSIGHT = {"replay_buffer_class": sb3.HerReplayBuffer}
REPLAYS = [{}, {"prioritized_replay": True}, {"n_steps": 3}, HINDSIGHT]


def contents(buffer):
    return [getattr(buffer, name) for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "arguments"),
    [
        (sb3_ext.DQN, {"prioritized_replay": True}),
        (sb3_ext.TD3, {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2))}),
        (sb3_ext.SAC, HINDSIGHT),
    ],
)
def test_replay_buffers_get_what_stock_sb3_stores_from_single_envs(algorithm, arguments, normalize):
    kwargs = {"as_dict": arguments is HINDSIGHT, "discrete": algorithm is sb3_ext.DQN}
    policy = "MultiInputPolicy" if kwargs["as_dict"] else "MlpPolicy"
    indices = iter(range(N_ENVS))
    oracle_env = make_vec_env(lambda: Script(next(indices), **kwargs), N_ENVS, normalize=normalize)
    env = make_vec_env(lambda: Scripts(N_ENVS, SAME_STEP, **kwargs), normalize=normalize)
    ours = algorithm(policy, env, **TINY, **arguments).learn(60)
    stock_arguments = {key: value for key, value in arguments.items() if key != "prioritized_replay"}
    stock = getattr(sb3, algorithm.__name__)(policy, oracle_env, **deepcopy(TINY), **stock_arguments).learn(60)
    assert_same(contents(ours.replay_buffer), contents(stock.replay_buffer))
    assert ours._episode_num == stock._episode_num
    assert list(ours.ep_success_buffer) == list(stock.ep_success_buffer)
    assert ours.learn(60, reset_num_timesteps=False)._n_updates > 0


def stored_steps(buffer):
    obs, next_obs, _, *rest = (each["observation"] if isinstance(each, dict) else each for each in contents(buffer))
    return [each[: buffer.pos] for each in (obs, next_obs, *rest)]


@pytest.mark.parametrize("longest_lead", [64, 2])
@pytest.mark.parametrize("replay", [*REPLAYS, {**HINDSIGHT, "replay_buffer_kwargs": {"copy_info_dict": True}}])
def test_no_reset_step_reaches_a_replay_buffer(replay, longest_lead, monkeypatch):
    monkeypatch.setattr("sb3_ext.training.off_policy.vector_steps.LONGEST_LEAD", longest_lead)
    is_her = "replay_buffer_class" in replay
    env = Scripts(torch=True, as_dict=is_her, discrete=True)
    ends = []
    model = sb3_ext.DQN("MultiInputPolicy" if is_her else "MlpPolicy", env, **TINY, **replay)
    model.learn(400, OnStep(lambda callback: ends.append(callback.locals["dones"].sum())))
    obs, next_obs, rewards, dones, timeouts = stored_steps(model.replay_buffer)
    index, episode, time = np.moveaxis(obs, -1, 0)
    is_last = time + 1 == length_of(index, episode)
    assert_same(next_obs, np.add(obs, (0, 0, 1)))
    assert_same(rewards, reward_of(index, time + 1))
    assert_same(dones * (1 - timeouts), is_last & ~is_cut(index, episode))
    assert len(np.unique(obs.reshape(-1, 3), axis=0)) == time.size
    assert model._episode_num == sum(ends)
    if is_her or "n_steps" in replay:
        follows = (obs[1:] == next_obs[:-1]).all(axis=-1)
        assert (follows | (dones[:-1] == 1)).all()
        assert (dones == is_last).all() == (longest_lead == 64)
    else:
        assert_same(dones, is_last)
        assert 400 - sum(ends[:-1]) - time.size in range(N_ENVS)


@pytest.mark.parametrize("replay", REPLAYS[::2])
def test_an_off_policy_run_with_reset_steps_resumes_exactly(replay, tmp_path):
    def saver():
        return CheckpointCallback(20, tmp_path, save_replay_buffer=True)

    whole = sb3_ext.SAC("MlpPolicy", Scripts(), **TINY, **replay).learn(200, saver())
    resumed = resume(tmp_path / "rl_model_100_steps.zip", Scripts(), saver())
    assert_same(contents(resumed.replay_buffer), contents(whole.replay_buffer))
    assert_same(weights(resumed), weights(whole))


def test_a_buffer_that_needs_unbroken_episodes_is_refused():
    lean = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    with pytest.raises(ValueError, match="handle_timeout_termination=True"):
        sb3_ext.SAC("MlpPolicy", Scripts(), **TINY, **lean).learn(10)


# Bad input.


def mislabelled(mode, label):
    env = Scripts(mode=mode)
    env.metadata = {"autoreset_mode": label}
    return env


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mislabelled(NEXT_STEP, DISABLED), "obey options"),
        (lambda: mislabelled(SAME_STEP, NEXT_STEP), "resets within the same step"),
        (lambda: mislabelled(NEXT_STEP, SAME_STEP), r"without info\['final_obs'\]"),
        (lambda: mislabelled(NEXT_STEP, "soon"), "Use one of"),
        (lambda: gym.make_vec("Blackjack-v1", 2), "FlattenObservation"),
        (lambda: make_vec_env(lambda: Scripts(), 3), "has 5 envs"),
        (lambda: make_vec_env(Scripts, 3, vec_env_cls=SubprocVecEnv), "steps all its envs itself"),
        (lambda: make_vec_env(lambda: Scripts(), n_workers=2), "Leave out n_workers"),
        (lambda: make_vec_env("Pendulum-v1", vec_env_cls=GymnasiumVecEnv), "no vector entry point"),
        (lambda: make_vec_env(Scripts, wrapper_class=gym.wrappers.ClipAction), "needs vector wrappers"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        PPO("MlpPolicy", build(), **SMALL).learn(80)


def test_the_training_env_cannot_be_the_evaluation_env():
    env = Scripts()
    with pytest.raises(ValueError, match="is the training env"):
        PPO("MlpPolicy", env, **SMALL).learn(80, EvalCallback(env))


# Many envs.


def lines_run(function):
    """Of any Python code. A loop that calls nothing counts too."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    gc.disable()  # A collection would run the finalizers of what earlier tests left behind.
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return count


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_python_does_no_more_in_a_step_of_many_envs(mode, as_dict, tmp_path):
    counts = []
    for n_envs in (120, 2400):
        kwargs = {"mode": mode, "as_dict": as_dict, "torch": as_dict}
        env = make_vec_env(Scripts, n_envs, env_kwargs=kwargs, normalize=True, monitor_dir=str(tmp_path / str(n_envs)))
        model = PPO("MultiInputPolicy" if as_dict else "MlpPolicy", env, **{**SMALL, "n_steps": 8})
        callback = EpisodeStatsCallback(["r", "is_success"], step_keys=["own"])
        collect(model, callback)
        model.rollout_buffer.reset()
        model._collector.start(model, env, model._last_obs, model._last_episode_starts, 8)
        counts.append(lines_run(partial(model._collector.take_steps, model, env, callback, model._end_step, 1)))
    assert counts[1] < counts[0] + 200


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("discrete", [False, True])
def test_nor_does_it_off_policy(mode, discrete):
    counts = []
    for n_envs in (120, 2400):
        env = make_vec_env(Scripts, n_envs, env_kwargs={"mode": mode, "discrete": discrete}, normalize=not discrete)
        own = {"n_steps": 3} if discrete else {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2))}
        arguments = {**TINY, "buffer_size": 30 * n_envs, "learning_starts": 10 * n_envs, **own}
        model = (sb3_ext.DQN if discrete else sb3_ext.TD3)("MlpPolicy", env, **arguments)
        _, callback = model._setup_learn(20 * n_envs)
        rollout = partial(model.collect_rollouts, env, callback, TrainFreq(7, TrainFrequencyUnit.STEP), model.replay_buffer)
        rollout(model.action_noise)
        counts.append(lines_run(partial(rollout, model.action_noise, model.learning_starts)))
    assert counts[1] < counts[0] + 200


# Files.


@pytest.mark.parametrize(
    "build",
    [
        lambda: gym.make_vec("CartPole-v1", N_ENVS),
        lambda: wrappers.NormalizeReward(gym.make_vec("CartPole-v1", N_ENVS, "sync")),
        lambda: Scripts(torch=True),
        lambda: gym.make_vec("InvertedPendulum-v5", N_ENVS),
    ],
)
def test_a_run_resumes_exactly(build, tmp_path, recwarn):
    def env():
        return make_vec_env(build, seed=1, normalize=True, monitor_dir=str(tmp_path))

    def callbacks():
        return [CheckpointCallback(16, tmp_path), EpisodeStatsCallback("l"), EvalCallback(build(), eval_freq=40, verbose=0)]

    whole = PPO("MlpPolicy", env(), **SMALL).learn(320, callbacks())
    episodes = log_rows(tmp_path / "0.monitor.csv")
    resumed = resume(tmp_path / "rl_model_160_steps.zip", env(), callbacks())
    assert_same(weights(resumed), weights(whole))
    assert log_rows(tmp_path / "0.monitor.csv") == episodes
    assert not [each for each in recwarn if "exactly" in str(each.message)]


def test_a_simulator_with_hidden_state_resumes_with_new_episodes_and_a_warning(tmp_path):
    def build():
        env = Scripts()
        env.engine = iter(range(3))
        return env

    PPO("MlpPolicy", build(), **SMALL).learn(160, CheckpointCallback(16, tmp_path))
    with pytest.warns(UserWarning, match="Starting new episodes.*engine, a range_iterator"):
        model = resume(tmp_path / "rl_model_80_steps.zip", build())
    assert model.num_timesteps == 160


def test_a_saved_model_takes_another_vector_env(tmp_path):
    PPO("MlpPolicy", make_vec_env(Scripts, normalize=True), **SMALL).learn(80).save(tmp_path / "model")
    model = load(tmp_path / "model", Scripts(10, SAME_STEP))
    model.set_env(Scripts(10, DISABLED))
    assert model.learn(160).get_vec_normalize_env().obs_rms.count > 200


def test_the_command_line_trains_resumes_plays_and_plots(capsys):
    options = "-n 1024 --save-freq 512 --eval-freq 512 --eval-episodes 2 -params n_envs:16 n_steps:16 n_epochs:1"
    run = train(f"--env CartPole-v1 --vec-env vector {options}")
    final = run / "CartPole-v1.zip"
    expected = weights(load(final))
    for path in (final, run / "rl_model_1024_steps.zip"):
        path.unlink(missing_ok=True)
    assert main(["train", "--resume", str(run)]) == 0
    assert_same(weights(load(final)), expected)
    assert [path.name for path in run.glob("*.monitor.csv")] == ["0.monitor.csv"]
    assert main(["eval", str(run)]) == 0
    assert main(["enjoy", str(run), "-n", "3", "--video", "pole.gif"]) == 0
    assert main(["plot", str(run), "-o", "curve.png"]) == 0
    assert Path("curve.png").exists()


def test_a_model_is_played_in_the_vector_env_that_it_trained_on():
    """ALE's vector env gives stacks of small grey frames, and its single env one large frame in colour."""
    params = "n_envs:2 n_steps:8 batch_size:16 n_epochs:1 policy:CnnPolicy"
    Path("pong.yml").write_text("default: {n_timesteps: 16, env_kwargs: {img_height: 36, img_width: 36}}")
    run = train(f"--env ALE/Pong-v5 --vec-env vector -conf pong.yml --eval-freq -1 -params {params}")
    zip_alone = (run / "ALE-Pong-v5.zip").rename("alone.zip")
    for model in (["--load-last-checkpoint", str(run)], [str(zip_alone)]):
        assert main(["eval", *model, "--episodes", "1", "--max-episode-steps", "5"]) == 0


def test_an_id_that_has_only_a_vector_entry_point_just_works(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Scripts-v0", vector_entry_point="tests.vector_envs:Scripts")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert PPO("MlpPolicy", "Scripts-v0", **{**SMALL, "batch_size": 16}).learn(16).ep_info_buffer
    Path("config.yml").write_text("Scripts-v0: {n_envs: 2000, n_steps: 4, batch_size: 4000, n_epochs: 1, n_timesteps: 8000}")
    run = train("--env Scripts-v0 -conf config.yml")
    assert load(run / "Scripts-v0.zip").n_envs == 2000
    assert main(["eval", str(run)]) == 0


def train_on_rank(rank):
    env = make_vec_env(Scripts, 1, env_kwargs={"num_envs": 1}, normalize=True)
    env.unwrapped.vector_env.state[:, 0] = rank  # So one rank takes a real step while the other only resets.
    return weights(sb3_ext.A2C("MlpPolicy", env, n_steps=1, seed=0, distributed=True, backend="torch").learn(40))


def test_ranks_agree_although_a_rollout_may_be_all_reset_steps(tmp_path):
    assert_same(*on_ranks(2, tmp_path, train_on_rank).checked())


def test_a_function_that_returns_a_vector_env_takes_no_workers():
    with pytest.raises(ValueError, match="steps all its envs itself"):
        make_vec_env(lambda: gym.make_vec("CartPole-v1", 4), 4, n_workers=2)
