# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The split comes from the env. SB3's settings, with normalisation; not tuned.
default:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  normalize: true

HalfCheetah-v5:
  <<: &cheetah
    n_timesteps: 1e6
    n_envs: 8
    n_steps: 256
    batch_size: 128
    n_epochs: 10
    gamma: 0.98
    gae_lambda: 0.92
    learning_rate: lin_5e-4
    normalize: true
    policy_kwargs: "dict(log_std_init=-1, activation_fn=nn.ReLU, ortho_init=False)"
  agents:
    back: {obs: "0:17", action: "0:3"}
    front: {obs: "0:17", action: "3:6"}

mamujoco/HalfCheetah-2x3: *cheetah
