# PPO with memory, for `--algo ppo -conf ppo_recurrent.yml`.

# For observations that are numbers.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  n_envs: 16
  policy: MlpGruPolicy
  n_steps: 64
  batch_size: 256
  normalize: true

# As in ppo.yml, but on single frames, so the GRU must work out the ball's velocity.
# Not tuned, and measured.
PongNoFrameskip-v4:
  n_timesteps: 7e5
  n_envs: 16
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {screen_size: 44}
  vec_env_wrapper: stable_baselines3.common.vec_env.VecTransposeImage
  normalize: {norm_reward: false}
  policy: CnnGruPolicy
  policy_kwargs: {normalize_images: false, features_extractor_kwargs: {features_dim: 256}, memory_size: 128, net_arch: []}
  n_steps: 64
  sequence_length: 16
  n_epochs: 3
  batch_size: 128
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_7e-4
  ent_coef: 0.01

# Single frames. An epoch is one step on the whole rollouts of a few envs. The wrapper skips the frames.
# Not tuned, and not measured.
atari:
  n_timesteps: 1e7
  n_envs: 16
  env_kwargs: {frameskip: 1}
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {terminal_on_life_loss: false}
  policy: CnnGruPolicy
  policy_kwargs: {memory_size: 512}
  n_steps: 128
  n_epochs: 12
  n_sampled_envs: 4
  huber_value_loss: true
  vf_coef: 1
  normalize_advantage: false
  learning_rate: lin_2.5e-4
  clip_range: 0.1
  ent_coef: 0.01
