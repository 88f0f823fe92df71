# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, on 8 envs.
# Not tuned, and not measured.
default:
  n_timesteps: 5e5
  n_envs: 8

# These four are the baselines for acktr.yml: each is the best of a few tries, with as many steps.
# Tuned, and measured.
CartPole-v1:
  n_timesteps: 2e5
  n_envs: 8
  learning_rate: lin_1e-3
  normalize: true

# Without gSDE, no rate that was tried learns to swing up.
# Tuned, and measured.
Pendulum-v1:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 8
  learning_rate: lin_1e-3
  gamma: 0.9
  gae_lambda: 0.9
  vf_coef: 0.4
  normalize: true
  use_sde: true
  policy_kwargs: {log_std_init: -2, ortho_init: false}

# Tuned, and measured.
HalfCheetah-v5: &mujoco
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 16
  learning_rate: lin_3e-3
  gamma: 0.98
  gae_lambda: 0.92
  normalize: true
  normalize_advantage: true
  policy_kwargs: {log_std_init: -1}

# Tuned, and measured.
Hopper-v5:
  <<: *mujoco
  n_steps: 32
  learning_rate: lin_2e-3
  gamma: 0.99
  gae_lambda: 0.95

# The usual settings for A2C on pixels. The wrapper skips the frames.
# Not tuned, and not measured.
atari:
  n_timesteps: 1e7
  n_envs: 16
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  ent_coef: 0.01
  policy_kwargs: "dict(optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))"
