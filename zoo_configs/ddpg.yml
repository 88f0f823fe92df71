# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the exploration noise that they lack.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5
  noise_type: normal
  noise_std: 0.1

# Not tuned, and measured.
Pendulum-v1:
  n_timesteps: 2e4
  gamma: 0.98
  learning_starts: 1000
  learning_rate: lin_1e-3
  noise_type: normal
  noise_std: 0.3
  noise_schedule: lin_1
  noise_floor: 0.3
  policy_kwargs: {net_arch: [64, 64]}

# Tuned, and measured.
dm_control/cartpole-swingup-v0: &dm_control
  n_timesteps: 1e5
  env_wrapper: gymnasium.wrappers.FlattenObservation  # SB3 has no n-step returns for a Dict.
  normalize: {norm_reward: false}
  n_steps: 5
  learning_starts: 5000
  batch_size: 128
  learning_rate: lin_5e-4
  critic_learning_rate: lin_1e-3
  critic_max_grad_norm: 1
  noise_type: ornstein-uhlenbeck
  noise_std: 1
  noise_schedule: lin_1
  noise_floor: 0.1
  policy_kwargs: {net_arch: [64, 64]}

# Not tuned, and measured.
dm_control/cheetah-run-v0: *dm_control
