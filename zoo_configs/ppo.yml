# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the rollout spread over 8 envs; not tuned.
default:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256

# SB3's settings, with normalisation and a shorter horizon; not tuned further.
Pendulum-v1:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256
  gamma: 0.9
  learning_rate: 1e-3
  normalize: true

# The settings of the cooperative form in dual_ppo.yml.
sb3_ext/ScratchAssistStatic-v0:
  n_timesteps: 5e5
  n_envs: 16
  n_steps: 200
  batch_size: 400
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: lin_1e-3
  normalize: true
  policy_kwargs: {log_std_init: -0.5}

# The usual settings for PPO on pixels; not tuned. The wrapper skips the frames.
atari:
  n_timesteps: 1e7
  n_envs: 8
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_steps: 128
  n_epochs: 3
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
