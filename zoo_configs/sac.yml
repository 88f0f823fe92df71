# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The fast recipe: narrow networks, and half an update for each step.
# Tuned, and measured.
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

# A learned alpha falls so early that the cheetah keeps its first gait.
# Tuned, and measured.
HalfCheetah-v5:
  <<: *default
  n_timesteps: 3.5e5
  gamma: 0.98
  n_steps: 1
  ent_coef: 0.15

# Not tuned, and measured.
Hopper-v5:
  <<: *default
  n_timesteps: 2e5

# The 78 contact forces are mostly zeros, and would double the arithmetic. The dynamics and the reward stay as they are.
# The same section of gac.yml scores higher.
# Tuned, and measured.
Ant-v5:
  <<: *default
  n_timesteps: 7e5
  env_kwargs: {include_cfrc_ext_in_observation: false}
  gamma: 0.98
  ent_coef: auto_0.02

# SB3's settings, for --stock and for runs that the recipe does not fit: CNNs, training by episodes, and -i with a model
# that learned from raw observations.
# Not tuned, and not measured.
stock:
  n_timesteps: 1e5

# RL Zoo's rate, on networks that are small enough for the task.
# Not tuned, and not measured.
Pendulum-v1:
  n_timesteps: 2e4
  learning_rate: 1e-3
  policy_kwargs: {net_arch: [64, 64]}

# Each action lasts five steps of the simulator, so that ten of them fill half a gait cycle.
# Tuned, and measured.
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
  normalize: {clip_obs: 5}
  learning_starts: 2000
  gradient_steps: 4
  batch_size: 128
  n_steps: 3
  gamma: 0.97
  tau: 0.02
  learning_rate: {linear: [1e-3, 1e-4]}
  policy_delay: 2
  ent_coef: auto_0.005
  target_entropy: -14
  lattice_noise: lin_0.2
  lattice_noise_steps: 2
  policy_kwargs: {net_arch: [256, 256], layer_norm: true}

# The simulator is so slow that the updates take a small share of the time. A looser integrator runs faster: score with
# --env-kwargs integrator_accuracy:5e-5. The adapter standardises its observations.
# Not tuned, and measured.
L2M2019-v0:
  n_timesteps: 1.5e4
  n_envs: 2
  env_kwargs: {integrator_accuracy: 1e-3}
  env_wrapper: sb3_ext.envs.L2MShapedReward
  normalize: {norm_obs: false}
  learning_starts: 500
  gradient_steps: 4
  batch_size: 128
  n_steps: 3
  gamma: 0.97
  tau: 0.02
  learning_rate: {linear: [1e-3, 1e-4]}
  policy_delay: 2
  ent_coef: auto_0.005
  target_entropy: -11
  lattice_noise: lin_0.2
  lattice_noise_steps: 2
  policy_kwargs: {net_arch: [256, 256], layer_norm: true}
