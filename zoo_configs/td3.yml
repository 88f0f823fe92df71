# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the exploration noise that they lack.
# Not tuned, and not measured.
default:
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
