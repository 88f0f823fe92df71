# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.
# gac_published.yml has the published settings, which take many times as long.

# The constructor's settings, with a longer warm-up and the published normalisation.
# Not tuned, and not measured.
default: &default
  n_timesteps: 1e6
  learning_starts: 1000
  random_steps: 4000
  normalize: {norm_reward: false, clip_obs: 5}

# Tuned, and measured.
Pendulum-v1:
  n_timesteps: 2e4

# A shorter horizon and quicker targets speed up the start.
# Tuned, and measured.
HalfCheetah-v5:
  <<: *default
  n_timesteps: 1e5
  gamma: 0.98
  tau: 0.01

# The first three take the published bands, which are lower since they pay less for a step.
# Not tuned, and not measured.
Hopper-v5:
  <<: *default
  alpha_min: 0.3
  alpha_max: 0.8

# Not tuned, and not measured.
Walker2d-v5: &walker
  <<: *default
  alpha_min: 0.7
  alpha_max: 1.4

# Not tuned, and not measured.
Ant-v5: *walker

# A million of its transitions would take 5.6 GB.
# Not tuned, and not measured.
Humanoid-v5:
  <<: *default
  n_timesteps: 3e6
  buffer_size: 5e5

# The muscle tasks have ten observers and 50 updates every 50 steps. Add --env-workers auto to step them on every core.
# Not tuned, and not measured.
myoLegWalk-v0:
  <<: *default
  n_timesteps: 2e6
  n_envs: 10
  train_freq: 50
  gradient_steps: 50
  buffer_size: 5e5
  gamma: 0.98
  tau: 0.01

# The adapter standardises its observations.
# Not tuned, and not measured.
L2M2019-v0:
  n_timesteps: 4e6
  n_envs: 10
  env_wrapper: sb3_ext.envs.L2MShapedReward
  train_freq: 50
  gradient_steps: 50
  learning_starts: 1000
  random_steps: 4000
  reward_scale: 0.1  # It pays up to 80 for each action.
