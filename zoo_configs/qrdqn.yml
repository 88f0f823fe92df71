# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# sb3-contrib's settings.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5

# The same on pixels, with a buffer of 5.6 GB. The wrapper skips the frames.
# Not tuned, and not measured.
atari:
  n_timesteps: 1e7
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  buffer_size: 1e5
  learning_starts: 5e4
