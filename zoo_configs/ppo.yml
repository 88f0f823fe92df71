# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the rollout spread over 8 envs; not tuned.
default:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256
