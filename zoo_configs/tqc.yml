# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SAC's fast recipe, with few quantiles.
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
  ent_coef: auto_0.2
  top_quantiles_to_drop_per_net: 1
  policy_kwargs: {net_arch: [96, 96, 96], n_quantiles: 10}

# SAC's section, for longer and on wider networks. The cheetah never falls, so no quantile is dropped.
# Not tuned, and measured.
HalfCheetah-v5:
  <<: *default
  n_timesteps: 7e5
  gamma: 0.98
  n_steps: 1
  ent_coef: 0.15
  top_quantiles_to_drop_per_net: 0
  policy_kwargs: {net_arch: [128, 128, 128], n_quantiles: 10}

# sb3-contrib's settings, for --stock and for runs that the recipe does not fit: CNNs, training by episodes, and -i with a model
# that learned from raw observations.
# Not tuned, and not measured.
stock:
  n_timesteps: 1e5

# It takes the place of `stock` on the Fetch envs, and has RL Zoo's settings with HER.
# Published, and not measured.
stock_hindsight:
  n_timesteps: 1e6
  policy: MultiInputPolicy
  learning_starts: 1000
  batch_size: 2048
  gamma: 0.95
  learning_rate: 1e-3
  tau: 0.05
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: {n_sampled_goal: 4, goal_selection_strategy: future}
  policy_kwargs: {net_arch: [512, 512, 512], n_critics: 2}

# Hindsight goals, and no teacher.
# Not tuned, and measured.
FetchPickAndPlace-v4: &fetch
  n_timesteps: 1.1e6
  policy: MultiInputPolicy
  n_envs: 8
  normalize: {norm_reward: false}
  learning_starts: 5000
  gradient_steps: 4
  batch_size: 256
  gamma: 0.95
  tau: 0.05
  learning_rate: {linear: [1.5e-3, 2e-4]}
  policy_delay: 2
  ent_coef: auto_0.02
  top_quantiles_to_drop_per_net: 1
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: {n_sampled_goal: 4, goal_selection_strategy: future}
  policy_kwargs: {net_arch: [128, 128, 128], n_quantiles: 10}

# Not tuned, and not measured.
FetchPush-v4: *fetch

# Not tuned, and not measured.
FetchSlide-v4: *fetch

# Not tuned, and not measured.
FetchReach-v4:
  <<: *fetch
  n_timesteps: 2e4
  batch_size: 256
  policy_kwargs: {net_arch: [64, 64]}

# RL Zoo's rate, on networks that are small enough for the task.
# Not tuned, and not measured.
Pendulum-v1:
  n_timesteps: 2e4
  learning_rate: 1e-3
  policy_kwargs: {net_arch: [64, 64]}
