"""Two agents share a HalfCheetah: one moves the back leg, the other the front. Usage: two_agent_cheetah.py [STEPS]"""

import sys

from sb3_ext import DualPPO, evaluate, load, make_vec_env

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300_000
env = make_vec_env("HalfCheetah-v5", n_envs=8, seed=0, normalize=True)
agents = {"back": {"obs": "0:17", "action": "0:3"}, "front": {"obs": "0:17", "action": [3, 4, 5]}}
model = DualPPO("MlpPolicy", env, n_steps=256, agents=agents, seed=0).learn(steps, progress_bar=True)
model.save("cheetah")  # One zip, with the normaliser's statistics inside.

result = evaluate(load("cheetah"), "HalfCheetah-v5", n_episodes=10, seed=100)
print(f"Mean return {result.mean_reward:.0f} +/- {result.std_reward:.0f}")
