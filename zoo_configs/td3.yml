# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the exploration noise that they lack.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5
  noise_type: normal
  noise_std: 0.1
