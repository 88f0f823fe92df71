# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the rollout spread over 8 envs; not tuned.
default:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256

# SB3's settings, with normalisation and a shorter horizon; not tuned further.
Pendulum-v1:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256
  gamma: 0.9
  learning_rate: 1e-3
  normalize: true
