# One policy and one central critic for a team of like agents: `-conf dual_ppo_shared.yml`.

# Not tuned, and measured.
mpe2/simple_spread_v4:
  n_timesteps: 3e6
  n_envs: 32
  n_steps: 50
  batch_size: 600
  n_epochs: 4
  gamma: 0.9
  ent_coef: 0.01
  learning_rate: lin_2e-3
  normalize: true
  shared_weights: true
  central_critic: true
  policy_kwargs: {net_arch: [128, 128], activation_fn: nn.ReLU}
