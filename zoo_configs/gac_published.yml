# The published settings: `sb3-ext train --algo gac -conf zoo_configs/gac_published.yml --env ...`.
# With d actions, the latent has d * d values, and the first layers are widened by d * d in the actor and by d in a critic.

# Published, and not measured.
HalfCheetah-v5: &shared
  n_timesteps: 3e6
  normalize: {norm_reward: false, clip_obs: 5}
  learning_starts: 1000
  random_steps: 10000
  train_freq: 50
  gradient_steps: 50
  kernel: mean_action
  n_action_samples: 100
  n_critic_samples: 100
  eval_latent_scale: 0.5
  alpha: auto_1.2
  alpha_min: 1.0
  alpha_max: 1.8
  latent_dim: 36
  policy_kwargs: {net_arch: {pi: [436, 300], qf: [406, 300]}, init_gain: 0.01}

# Published, and not measured.
Hopper-v5:
  <<: *shared
  alpha: auto_0.5
  alpha_min: 0.3
  alpha_max: 0.8
  latent_dim: 9
  policy_kwargs: {net_arch: {pi: [409, 300], qf: [403, 300]}, init_gain: 0.01}

# Published, and not measured.
Walker2d-v5:
  <<: *shared
  alpha: auto_1.0
  alpha_min: 0.7
  alpha_max: 1.4
  latent_dim: 36
  policy_kwargs: {net_arch: {pi: [436, 300], qf: [406, 300]}, init_gain: 0.01}

# Published, and not measured.
Ant-v5:
  <<: *shared
  alpha: auto_1.0
  alpha_min: 0.7
  alpha_max: 1.4
  latent_dim: 64
  policy_kwargs: {net_arch: {pi: [464, 300], qf: [408, 300]}, init_gain: 0.01}

# Published, and not measured.
Humanoid-v5:
  <<: *shared
  alpha: auto_1.2
  alpha_min: 1.0
  alpha_max: 1.8
  latent_dim: 289
  policy_kwargs: {net_arch: {pi: [689, 300], qf: [417, 300]}, init_gain: 0.01}

# Published, and not measured.
HumanoidStandup-v5:
  <<: *shared
  alpha: auto_1.2
  alpha_min: 1.0
  alpha_max: 1.8
  latent_dim: 289
  policy_kwargs: {net_arch: {pi: [689, 300], qf: [417, 300]}, init_gain: 0.01}
  reward_scale: 0.05

# The parallel form.
# Published, and not measured.
L2M2019-v0:
  <<: *shared
  alpha: auto_1.2
  alpha_min: 1.0
  alpha_max: 1.5
  latent_dim: 484
  policy_kwargs: {net_arch: {pi: [884, 300], qf: [422, 300]}, init_gain: 0.01}
  n_timesteps: 4e6
  n_envs: 10
  normalize: false
  env_kwargs: {difficulty: 1}
  env_wrapper: sb3_ext.envs.L2MShapedReward
