# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, on 8 envs; not tuned.
default:
  n_timesteps: 5e5
  n_envs: 8
