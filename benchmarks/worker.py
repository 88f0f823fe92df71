"""One trainer in a process of its own. It trains as many steps as each line of input asks, and answers in JSON."""

import json
import os
import resource
import sys
import tempfile
import time
from typing import Any

AGENTS = {"back": {"obs": "0:17", "action": "0:3"}, "front": {"obs": "0:17", "action": "3:6"}}
ROLLOUT = 2048


class Simulator:
    """Steps Gymnasium's envs with random actions and does nothing else: the speed that no trainer on them can pass."""

    def __init__(self, env_id: str, n_envs: int) -> None:
        import gymnasium as gym

        import sb3_ext  # noqa: F401 (it registers our envs)

        self.env, self.num_timesteps = self, 0
        self.envs = [gym.make(env_id) for _ in range(n_envs)]
        self.actions = [self.envs[0].action_space.sample() for _ in range(ROLLOUT)]
        for env in self.envs:
            env.reset(seed=0)

    def step(self, first: int) -> None:
        for index, env in enumerate(self.envs):
            if any(env.step(self.actions[(first + index) % ROLLOUT])[2:4]):
                env.reset()

    def learn(self, steps: int, reset_num_timesteps: bool) -> None:
        for first in range(0, steps, len(self.envs)):
            self.step(first)
        self.num_timesteps += steps


def random_trajectories(env: Any) -> list[dict[str, Any]]:
    """What they show does not change the time that training takes."""
    import numpy as np

    rng, shape = np.random.default_rng(0), env.observation_space.shape
    acts = np.array([env.action_space.sample() for _ in range(1000)])
    return [{"obs": rng.normal(size=(1001, *shape)).astype(np.float32), "acts": acts, "terminal": False} for _ in range(10)]


class ImitationGAIL:
    """imitation's GAIL on SB3's PPO, with our discriminator's size, batches and number of updates. It has no penalty."""

    def __init__(self, env: Any) -> None:
        import torch as th
        from imitation.algorithms.adversarial.gail import GAIL
        from imitation.data.types import Trajectory
        from imitation.rewards.reward_nets import BasicRewardNet
        from imitation.util.logger import configure
        from stable_baselines3 import PPO

        self._generator = PPO("MlpPolicy", env, n_steps=ROLLOUT // env.num_envs, seed=0, device="cpu")
        self._trainer = GAIL(
            demonstrations=[Trajectory(infos=None, **each) for each in random_trajectories(env)],
            demo_batch_size=128,
            venv=env,
            gen_algo=self._generator,
            reward_net=BasicRewardNet(env.observation_space, env.action_space, hid_sizes=(100, 100), activation=th.nn.Tanh),
            n_disc_updates_per_round=5 * ROLLOUT // 128,
            allow_variable_horizon=True,
            log_dir=(folder := tempfile.mkdtemp()),
            custom_logger=configure(folder, []),
        )
        self.env = self._generator.env

    @property
    def num_timesteps(self) -> int:
        return self._generator.num_timesteps

    def learn(self, steps: int, reset_num_timesteps: bool) -> None:
        self._trainer.train(steps)


class RLtoolsSAC:
    """RLtools' SAC behind a Gymnasium env. Its defaults are 64-64 networks, batches of 100 and one update for each step."""

    def __init__(self, env_id: str) -> None:
        import gymnasium as gym
        import rltools

        self.env = gym.wrappers.RescaleAction(gym.make(env_id), -1.0, 1.0)
        self.env.reset(seed=0)
        self.num_timesteps = 0
        # The limit is compiled in, and must outlast every turn.
        self._module = rltools.SAC(lambda: self.env, enable_evaluation=False, STEP_LIMIT=10**8, REPLAY_BUFFER_CAP=10**6)
        self._state = self._module.State(0)

    def learn(self, steps: int, reset_num_timesteps: bool) -> None:
        for _ in range(steps):
            self._state.step()
        self.num_timesteps += steps


def with_classes(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """JSON carries an activation and an optimiser by name."""
    import torch as th

    homes = {"activation_fn": th.nn, "optimizer_class": th.optim}
    return {key: getattr(homes[key], value) if key in homes else value for key, value in policy_kwargs.items()}


def build_env(env_id: str, n_envs: int, is_ours: bool, normalize: bool, **env_options: Any) -> Any:
    if is_ours:
        from sb3_ext import make_vec_env

        return make_vec_env(env_id, n_envs, normalize=normalize, **env_options)
    from stable_baselines3.common import env_util, vec_env

    if "NoFrameskip" in env_id:
        import ale_py  # noqa: F401

        return vec_env.VecFrameStack(env_util.make_atari_env(env_id, n_envs), 4)
    if env_id.startswith("sb3_ext/"):
        import sb3_ext.envs  # noqa: F401
    env = env_util.make_vec_env(env_id, n_envs, vec_env_cls=getattr(vec_env, env_options.get("vec_env_cls", "DummyVecEnv")))
    return vec_env.VecNormalize(env) if normalize else env


def build(trainer: str, env_id: str, n_envs: int, **options: Any) -> Any:
    """A model with its default settings, but for ``options``. After a plus sign, ``trainer`` may ask for another env stack."""
    if trainer == "simulator":
        return Simulator(env_id, n_envs)
    if trainer == "rltools.SAC":  # Its MKL and torch cannot share a process.
        return RLtoolsSAC(env_id)
    import torch as th

    th.set_num_threads(options.pop("torch_threads", 1))
    if trainer.startswith("shipped."):
        from sb3_ext import make_model

        return make_model(trainer.removeprefix("shipped."), env_id, seed=0, **options.pop("env_options", {}), **options)
    if trainer.startswith("games."):
        import game_trainers

        return getattr(game_trainers, trainer.removeprefix("games."))(n_envs, **options)
    name, _, stack = trainer.partition("+")
    package, _, class_name = name.partition(".")
    module, policy = __import__(package), "CnnPolicy" if "NoFrameskip" in env_id else "MlpPolicy"
    if "policy_kwargs" in options:
        options["policy_kwargs"] = with_classes(options["policy_kwargs"])
    if class_name.startswith("Dual") and "/" not in env_id:
        options["agents"] = AGENTS
    if class_name.endswith(("PPO", "GAIL")):
        options.setdefault("n_steps", ROLLOUT // n_envs)
    if (class_name, policy) == ("ACKTR", "CnnPolicy"):
        options["policy_kwargs"] = {"features_extractor_class": module.NarrowCNN, "net_arch": []}
    normalize = class_name.startswith("Dual") or (
        env_id.startswith(("HalfCheetah", "Humanoid")) and class_name.endswith("PPO")
    )
    if stack == "vector":  # SB3 has no adapter for a vector env, so its trainers get ours.
        from sb3_ext.envs import GymnasiumVecEnv

        options["env_options"] = {"vec_env_cls": GymnasiumVecEnv}
    env = build_env(env_id, n_envs, stack in ("ours", "vector"), normalize, **options.pop("env_options", {}))
    if name == "imitation.GAIL":
        return ImitationGAIL(env)
    if class_name == "GAIL":
        options |= {"demonstrations": random_trajectories(env), "warmup_rollouts": 0}
    options.setdefault("device", "cpu")
    return getattr(module, class_name)(options.pop("policy", policy), env, seed=0, **options)


def main() -> None:
    # Compiled trainers print too, so the descriptor itself is redirected.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    options = json.loads(sys.argv[4])
    cores = options.pop("cores", [-1])
    if hasattr(os, "sched_setaffinity"):  # JAX obeys no thread limit, so every trainer is held to its cores.
        usable = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {usable[index] for index in cores})
    model = build(sys.argv[1], sys.argv[2], int(sys.argv[3]), **options)
    step, env_seconds = model.env.step, 0.0

    def timed_step(actions: Any) -> Any:
        nonlocal env_seconds
        start = time.perf_counter()
        result = step(actions)
        env_seconds += time.perf_counter() - start
        return result

    model.env.step = timed_step
    for line in sys.stdin:
        env_seconds, start, steps_before = 0.0, time.perf_counter(), model.num_timesteps
        cpu_start = time.process_time()
        model.learn(int(line), reset_num_timesteps=False)
        seconds = time.perf_counter() - start
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        answer = {
            "steps": model.num_timesteps - steps_before,
            "seconds": seconds,
            "cpu_seconds": time.process_time() - cpu_start,
            "env_seconds": env_seconds,
            "peak_mb": peak_mb,
        }
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
