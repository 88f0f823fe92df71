# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SAC's fast recipe with 1-step returns, a smaller tau and half the learning rate, which suit TD3 better.
# Tuned, and measured.
default:
  n_timesteps: 3e5
  n_envs: 8
  normalize: {norm_reward: false}
  learning_starts: 5000
  gradient_steps: 4
  batch_size: 128
  tau: 0.01
  learning_rate: lin_1e-3
  noise_type: normal
  noise_std: 0.1
  policy_kwargs: {net_arch: [96, 96, 96]}

# SB3's settings with exploration noise, for --stock and for runs that the recipe does not fit: CNNs, training by episodes, and -i
# with a model that learned from raw observations.
# Not tuned, and not measured.
stock:
  n_timesteps: 1e5
  noise_type: normal
  noise_std: 0.1

# RL Zoo's rate, on networks that are small enough for the task.
# Not tuned, and not measured.
Pendulum-v1:
  n_timesteps: 2e4
  learning_rate: 1e-3
  policy_kwargs: {net_arch: [64, 64]}
  gamma: 0.98
  learning_starts: 1000
  noise_type: normal
  noise_std: 0.1
