# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The split comes from the env. The published settings, on 8 envs and with normalisation.
# Published, and not measured.
default:
  n_timesteps: 1e6
  n_envs: 8
  learning_rate: lin_0.25
  ent_coef: 0.0
  normalize: true
