# SAC in a loop that goes by episodes: random actions at first, then gradient_steps updates
# after every step. For a save every 100 episodes of 1,000 steps, pass --save-freq 1e5.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  learning_starts: 1e4
  train_freq: 1
  gradient_steps: 1
  callback: sb3_ext.PhaseTimerCallback
