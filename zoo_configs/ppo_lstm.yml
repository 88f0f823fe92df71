# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# sb3-contrib's settings.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5
