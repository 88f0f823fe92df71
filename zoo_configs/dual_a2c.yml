# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The split comes from the env. SB3's settings, on 8 envs and with normalisation.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  n_envs: 8
  normalize: true

# Not tuned, and not measured.
HalfCheetah-v5:
  n_timesteps: 1e6
  n_envs: 8
  normalize: true
  agents:
    back: {obs: "0:17", action: "0:3"}
    front: {obs: "0:17", action: "3:6"}
