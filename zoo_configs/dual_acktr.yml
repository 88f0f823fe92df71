# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The split comes from the env. The published rate, on 8 envs and with normalisation.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  n_envs: 8
  learning_rate: lin_0.25
  normalize: true

# ACKTR's section for the whole cheetah.
# Not tuned, and measured.
mamujoco/HalfCheetah-2x3:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  normalize: true
  gamma: 0.98
  gae_lambda: 0.95
  desired_kl: 0.01
  n_critic_steps: 10
  critic_kfac_kwargs: {lr: 0.1}
  policy_kwargs: {log_std_init: -2}
