# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SAC's fast recipe.
# Not tuned, and not measured.
default: &default
  n_timesteps: 3e5
  n_envs: 8
  normalize: {norm_reward: false}
  learning_starts: 5000
  gradient_steps: 4
  batch_size: 128
  n_steps: 3
  tau: 0.03
  learning_rate: lin_2e-3
  policy_delay: 2
  ent_coef: auto_0.2
  policy_kwargs: {net_arch: [96, 96, 96]}

# SAC's settings, for the runs that the recipe does not fit: CNNs, training by episodes, and -i with a model that learned from
# raw observations.
# Not tuned, and not measured.
stock:
  n_timesteps: 1e5

# SAC's section, for longer.
# Not tuned, and measured.
mamujoco/HalfCheetah-2x3:
  <<: *default
  n_timesteps: 7e5
  gamma: 0.98
  n_steps: 1
  ent_coef: 0.15

# The spot is a few steps away, so a short horizon learns sooner.
# Tuned, and measured.
sb3_ext/ScratchAssist-v0:
  <<: *default
  n_timesteps: 8e4
  learning_starts: 2000
  gradient_steps: 8
  gamma: 0.9
  policy_kwargs: {net_arch: [128, 128]}

# For any assistive_gym/ id. The simulator is so slow that more updates cost little.
# Not tuned, and measured.
assistive_gym:
  <<: *default
  n_timesteps: 3e5
  learning_starts: 3200
  gradient_steps: 16
  gamma: 0.95
  tau: 0.02
  learning_rate: 7e-4
  ent_coef: auto_0.05
  policy_kwargs: {net_arch: [128, 128, 128]}
