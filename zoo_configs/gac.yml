# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.
# gac_published.yml has the published settings, which take many times as long.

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
  policy_kwargs: {net_arch: [96, 96, 96]}

# The constructor's settings, with a longer warm-up and the published normalisation. They serve the runs that the recipe does not
# fit: CNNs, and training by episodes.
# Not tuned, and not measured.
stock: &stock
  n_timesteps: 1e6
  learning_starts: 1000
  random_steps: 4000
  normalize: {norm_reward: false, clip_obs: 5}

# Tuned, and measured.
Pendulum-v1:
  n_timesteps: 2e4

# As for SAC.
# Not tuned, and measured.
HalfCheetah-v5:
  <<: *default
  n_timesteps: 3.5e5
  gamma: 0.98
  n_steps: 1

# The next three are SAC's sections with the published bands, which are lower since these envs pay less for a step.
# Not tuned, and measured.
Hopper-v5:
  <<: *default
  n_timesteps: 2e5
  alpha_min: 0.3
  alpha_max: 0.8

# Not tuned, and measured.
Walker2d-v5: &walker
  <<: *default
  alpha_min: 0.7
  alpha_max: 1.4

# Not tuned, and measured.
Ant-v5:
  <<: *walker
  n_timesteps: 9e5
  env_kwargs: {include_cfrc_ext_in_observation: false}
  gamma: 0.98

# A million of its transitions would take 5.6 GB.
# Not tuned, and not measured.
Humanoid-v5:
  <<: *stock
  n_timesteps: 3e6
  buffer_size: 5e5

# SAC's section, with Walker2d's band of alpha.
# Not tuned, and measured.
myoLegWalk-v0:
  n_timesteps: 3e5
  n_envs: 8
  env_wrapper:
    - sb3_ext.envs.ActionRepeat: {n_steps: 5}
    - sb3_ext.envs.MirroredGait
    - sb3_ext.envs.MuscleGroups:
        sides: [_r, _l]
        groups:
          - [iliacus, psoas, sart]
          - ["glmax*"]
          - ["add*", grac]
          - [glmed1, glmin1, glmin2, tfl]
          - [glmed2, glmed3, glmin3, piri]
          - [bflh, "semi*"]
          - ["vas*"]
          - ["gas*"]
          - [tibant, edl, ehl]
          - [tibpost, fdl, fhl]
          - ["per*"]
  normalize: {norm_reward: false, clip_obs: 5}
  reward_scale: 0.1  # It pays up to 125 for each action.
  learning_starts: 2000
  gradient_steps: 4
  batch_size: 128
  n_steps: 3
  gamma: 0.97
  tau: 0.02
  learning_rate: {linear: [1e-3, 1e-4]}
  policy_delay: 2
  alpha_min: 0.7
  alpha_max: 1.4
  lattice_noise: lin_0.2
  lattice_noise_steps: 2
  policy_kwargs: {net_arch: [256, 256], layer_norm: true}

# Ten observers, and 50 updates every 50 steps. The adapter standardises its observations.
# Not tuned, and not measured.
L2M2019-v0:
  n_timesteps: 4e6
  n_envs: 10
  env_wrapper: sb3_ext.envs.L2MShapedReward
  train_freq: 50
  gradient_steps: 50
  learning_starts: 1000
  random_steps: 4000
  reward_scale: 0.1  # It pays up to 80 for each action.
