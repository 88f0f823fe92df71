# What `tune` searches for each algorithm, unless a config's `search_space` says otherwise.

a2c: &a2c
  <<: &on_policy
    gamma: &gamma [0.9, 0.95, 0.98, 0.99, 0.995]
    gae_lambda: &lambda [0.8, 0.9, 0.95, 0.98]
    ent_coef: {low: 1e-5, high: 0.05, log: true}
  learning_rate: &rate {low: 1e-4, high: 5e-3, log: true}
  n_steps: [5, 8, 16, 32, 64, 128]
  normalize_advantage: [false, true]
  policy_kwargs.activation_fn: &activation [nn.Tanh, nn.ReLU]
dual_a2c: *a2c

ppo: &ppo
  <<: *on_policy
  learning_rate: *rate
  n_steps: [32, 64, 128, 256, 512, 1024, 2048]
  batch_size: [64, 128, 256, 512]
  n_epochs: [5, 10, 20]
  clip_range: [0.1, 0.2, 0.3, 0.4]
  policy_kwargs.activation_fn: *activation
dual_ppo: *ppo
gail:
  <<: *ppo
  discriminator_learning_rate: {low: 1e-4, high: 3e-3, log: true}
  discriminator_epochs: [1, 2, 5]
  gradient_penalty: {low: 0.1, high: 10, log: true}
ppo_lstm:
  <<: *ppo
  policy_kwargs.lstm_hidden_size: [32, 64, 128, 256]

acktr: &acktr
  <<: *on_policy
  n_steps: [8, 16, 32, 64, 128, 256]
  normalize_advantage: [false, true]
  learning_rate: {low: 0.01, high: 1, log: true}
  kfac_kwargs.kl_clip: {low: 1e-4, high: 1e-2, log: true}
dual_acktr: *acktr

trpo:
  gamma: *gamma
  gae_lambda: *lambda
  learning_rate: *rate
  n_steps: [128, 256, 512, 1024, 2048]
  target_kl: {low: 1e-3, high: 0.1, log: true}
  n_critic_updates: [5, 10, 20]

option_a3c:
  <<: *on_policy
  learning_rate: {low: 1e-4, high: 1e-2, log: true}
  policy_kwargs.lstm_hidden_size: [4, 8, 16, 32, 64]

crossq: &off_policy
  gamma: *gamma
  learning_rate: {low: 1e-4, high: 3e-3, log: true}
  batch_size: [64, 128, 256, 512]
  learning_starts: [100, 1000, 10000]

sac: &sac
  <<: *off_policy
  tau: [0.002, 0.005, 0.01, 0.02, 0.05]
  policy_kwargs.net_arch: [[64, 64], [256, 256], [400, 300]]
tqc:
  <<: *sac
  top_quantiles_to_drop_per_net: {low: 0, high: 5}
gac:
  <<: *sac
  reward_scale: {low: 0.1, high: 10, log: true}

td3: &td3
  <<: *sac
  noise_type: [normal, ornstein-uhlenbeck]
  noise_std: {low: 0.02, high: 0.5, log: true}
ddpg: *td3

dqn: &dqn
  <<: *off_policy
  batch_size: [32, 64, 128, 256]
  train_freq: [4, 8, 16]
  gradient_steps: [1, 2, 4, 8]
  target_update_interval: [10, 100, 1000, 10000]
  exploration_fraction: {low: 0.02, high: 0.5}
  exploration_final_eps: {low: 0.01, high: 0.2, log: true}
  policy_kwargs.net_arch: [[64, 64], [256, 256]]
qrdqn:
  <<: *dqn
  policy_kwargs.n_quantiles: [10, 25, 50, 100, 200]

ars:
  learning_rate: {low: 2e-3, high: 0.1, log: true}
  delta_std: {low: 5e-3, high: 0.3, log: true}
  n_delta: [4, 8, 16, 32]
  n_top: [1, 2, 4]
