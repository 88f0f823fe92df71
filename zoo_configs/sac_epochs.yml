# SAC in a loop that goes by epochs, with gradient_steps updates after every step. For an evaluation and a snapshot
# after each epoch of 1,000 steps, pass --eval-freq 1000 --save-freq 1000 --keep-checkpoints 3.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  learning_starts: 1000
  train_freq: 1
  gradient_steps: 1
  callback: sb3_ext.PhaseTimerCallback
