"""Options on another task: rock a car up a hill by pushing until it stops. Usage: mountain_car_options.py [STEPS]"""

import sys

from sb3_ext import Option, OptionA3C, evaluate

# An observation is the position and the velocity. Single random pushes never reach the flag, but these do.
options = {
    "left": Option(lambda obs: 0, is_done=lambda obs: obs[1] > 0, max_steps=60, min_steps=5),
    "right": Option(lambda obs: 2, is_done=lambda obs: obs[1] < 0, max_steps=60, min_steps=5),
    "coast": Option(lambda obs: 1, max_steps=20),
}
model = OptionA3C("MlpPolicy", "MountainCar-v0", options=options, features=lambda obs: (2 * obs[0] + 1, 30 * obs[1]), seed=0)
model.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000).save("mountain_car")
print(f"mean return {evaluate(model, 'MountainCar-v0', n_episodes=20, seed=1).mean_reward:.0f}")
