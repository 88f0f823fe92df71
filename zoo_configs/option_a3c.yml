# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# For Discrete actions, each of which is then an option of one step.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5

# 600 episodes, of which the first 100 clone the behaviours.
# Tuned, and measured.
FetchPickAndPlace-v4: &fetch
  n_timesteps: 3e4
  controller_reward: dense
  gamma: 0.98
  learning_rate: lin_3e-3
  # With 32 units, some seeds learn the usual order by heart, and then go on retracting after the block has been dropped.
  policy_kwargs: {lstm_hidden_size: 4}

# Tuned, and measured.
FetchPickAndPlaceRotated-v0:
  <<: *fetch

# Pushing needs finer motions than carrying, so 200 of the 600 episodes clone the behaviours.
# Tuned, and measured.
FetchPush-v4:
  <<: *fetch
  cloning_steps: 10000

# An episode ends at its first success, so these are about 550 episodes.
# Not tuned, and measured.
PandaPickAndPlace-v3:
  <<: *fetch
  n_timesteps: 1.5e4
