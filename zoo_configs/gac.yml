# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

default: &default
  n_timesteps: 1e6
  learning_starts: 1000
  random_steps: 4000
  normalize: {norm_reward: false, clip_obs: 5}

myoLegWalk-v0:
  <<: *default
  n_envs: 10
  train_freq: 50
  gradient_steps: 50

L2M2019-v0:
  n_timesteps: 4e6
  n_envs: 10
  env_wrapper: sb3_ext.envs.L2MShapedReward
  train_freq: 50
  gradient_steps: 50
