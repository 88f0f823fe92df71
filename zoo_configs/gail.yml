# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.
# Each needs -params demonstrations:FILE.

# The published discriminator and SB3's PPO, with normalisation.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  normalize: true

# Not tuned, and measured.
CartPole-v1:
  n_timesteps: 2e5
  n_envs: 8
  n_steps: 256
  warmup_epochs: 10
  learning_rate: lin_5e-4

# Tuned, and measured.
Pendulum-v1:
  n_timesteps: 3e5
  n_envs: 8
  n_steps: 256
  gamma: 0.95
  gradient_penalty: 1
  learning_rate: lin_1e-3
  warmup_epochs: 10
  discriminator_epochs: 2
  normalize: true

# Not tuned, and measured.
HalfCheetah-v5:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  batch_size: 128
  gamma: 0.98
  gae_lambda: 0.92
  learning_rate: lin_5e-4
  warmup_epochs: 10
  discriminator_epochs: 2
  normalize: true
  policy_kwargs: {log_std_init: -1, activation_fn: nn.ReLU, ortho_init: false}
