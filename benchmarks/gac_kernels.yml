# The settings under which GAC's default kernel was chosen: one update for each step.
HalfCheetah-v5:
  n_timesteps: 30000
  learning_starts: 1000
  random_steps: 4000
  normalize: {norm_reward: false, clip_obs: 5}
  gamma: 0.98
  tau: 0.01
