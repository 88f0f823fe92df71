"""Options on another task: rock a car up a hill by pushing until it stops. Usage: mountain_car_options.py [STEPS]"""

import sys

from gymnasium.wrappers import TransformReward

from sb3_ext import Option, OptionA3C, evaluate, make_vec_env

# An observation is the position and the velocity. Single random pushes never reach the flag, but these do.
options = {
    "left": Option(lambda obs: 0, is_done=lambda obs: obs[1] > 0, max_steps=60, min_steps=5),
    "right": Option(lambda obs: 2, is_done=lambda obs: obs[1] < 0, max_steps=60, min_steps=5),
    "coast": Option(lambda obs: 1, max_steps=20),
}
# With one update an episode, the critic would take too long to reach returns of -100.
env = make_vec_env("MountainCar-v0", wrapper_class=lambda env: TransformReward(env, lambda reward: 0.02 * reward))
model = OptionA3C("MlpPolicy", env, 3e-3, options=options, features=lambda obs: (2 * obs[0] + 1, 30 * obs[1]), seed=0)
model.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 60_000).save("mountain_car")
print(f"mean return {evaluate(model, 'MountainCar-v0', n_episodes=20, seed=1).mean_reward:.0f}")
