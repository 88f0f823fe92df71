"""A PettingZoo env whose agents differ, each with its own network and learning rate. Usage: speaker_and_listener.py [STEPS]"""

import sys

from mpe2 import simple_speaker_listener_v4

from sb3_ext import DualPPO, evaluate, make_vec_env

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
env = make_vec_env(simple_speaker_listener_v4.parallel_env, n_envs=8, seed=0, normalize=True)
small_speaker = {"speaker_0": {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [16]}}}
model = DualPPO("MlpPolicy", env, n_steps=256, agent_kwargs=small_speaker, seed=0).learn(steps, progress_bar=True)

for name, mean_return in evaluate(
    model, simple_speaker_listener_v4.parallel_env, n_episodes=50, seed=100
).agent_rewards.items():
    print(f"{name}: mean return {mean_return:.1f}")
