# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SAC's fast recipe, with few quantiles.
# Not tuned, and not measured.
default:
  n_timesteps: 5e5
  n_envs: 8
  normalize: {norm_reward: false}
  learning_starts: 5000
  gradient_steps: 4
  batch_size: 128
  n_steps: 3
  tau: 0.01
  learning_rate: lin_1e-3
  policy_delay: 2
  ent_coef: auto_0.1
  top_quantiles_to_drop_per_net: 1
  policy_kwargs: {net_arch: [128, 128], n_quantiles: 10}

# sb3-contrib's settings, for --stock and for runs that the recipe does not fit: CNNs, training by episodes, and -i with a model
# that learned from raw observations.
# Not tuned, and not measured.
stock:
  n_timesteps: 1e5

# The end-to-end baseline for option_a3c: 20,000 episodes with hindsight goals.
# Not tuned, and not measured.
FetchPickAndPlace-v4: &fetch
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
