# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5

# Not tuned, and measured.
CartPole-v1: &every_option
  n_timesteps: 1e5
  double_q: true
  dueling: true
  prioritized_replay: true
  param_noise: true
  n_steps: 3
  learning_rate: lin_1e-3
  buffer_size: 1e5
  learning_starts: 1000
  batch_size: 64
  target_update_interval: 500
  exploration_fraction: 0.2

# Not tuned, and measured.
Acrobot-v1: *every_option

# Not tuned, and measured.
MountainCar-v0:
  <<: *every_option
  normalize: {norm_reward: false}

# SB3's settings on pixels, with a buffer of 5.6 GB. The wrapper skips the frames.
# Not tuned, and not measured.
atari:
  n_timesteps: 1e7
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  buffer_size: 1e5
  learning_starts: 5e4
