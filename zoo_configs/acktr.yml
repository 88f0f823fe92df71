# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The published settings, with normalisation: the critic shares the trust region, so it moves slowly towards large returns.
default: &default
  n_timesteps: 5e5
  n_envs: 8
  learning_rate: lin_0.25
  ent_coef: 0.0
  normalize: true

CartPole-v1:
  <<: *default
  n_timesteps: 2e5
