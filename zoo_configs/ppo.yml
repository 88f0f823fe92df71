# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# SB3's settings, with the rollout spread over 8 envs.
# Not tuned, and not measured.
default:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256

# SB3's settings, with normalisation and a shorter horizon.
# Not tuned, and measured.
Pendulum-v1:
  n_timesteps: 1e5
  n_envs: 8
  n_steps: 256
  gamma: 0.9
  learning_rate: 1e-3
  normalize: true

# The settings of dual_ppo.yml.
# Not tuned, and measured.
HalfCheetah-v5:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  batch_size: 128
  gamma: 0.98
  gae_lambda: 0.92
  learning_rate: lin_5e-4
  normalize: true
  policy_kwargs: {log_std_init: -1, activation_fn: nn.ReLU, ortho_init: false}

# The settings of the cooperative form in dual_ppo.yml.
# Not tuned, and measured.
sb3_ext/ScratchAssistStatic-v0:
  n_timesteps: 5e5
  n_envs: 16
  n_steps: 200
  batch_size: 400
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: lin_1e-3
  normalize: true
  policy_kwargs: {log_std_init: -0.5}

# The usual settings for PPO on pixels. The wrapper skips the frames.
# Not tuned, and not measured.
atari:
  n_timesteps: 1e7
  n_envs: 8
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
  n_steps: 128
  n_epochs: 3
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01

# On frames of 44 by 44, NatureCNN needs a sixth of its usual arithmetic. Each pixel is normalised by its own statistics, which
# makes the ball stand out. The frames are stacked and transposed first, since SB3 transposes only images of bytes.
# Tuned, and measured.
PongNoFrameskip-v4:
  n_timesteps: 1.5e6
  n_envs: 16
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {screen_size: 44}
  vec_env_wrapper:
    - stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 4}
    - stable_baselines3.common.vec_env.VecTransposeImage
  normalize: {norm_reward: false}
  policy: CnnPolicy
  policy_kwargs: {normalize_images: false, features_extractor_kwargs: {features_dim: 256}}
  n_steps: 64
  n_epochs: 3
  batch_size: 128
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_7e-4
  ent_coef: 0.01

# These have memory. ppo_recurrent.yml has the same for other envs and any Atari game.
# Tuned, and measured.
sb3_ext/CartPoleNoVel-v1:
  n_timesteps: 3e5
  n_envs: 32
  policy: MlpGruPolicy
  n_steps: 64
  batch_size: 512
  n_epochs: 8
  gae_lambda: 0.9
  vf_coef: 0.1
  learning_rate: lin_1e-3
  clip_range: lin_0.2
  normalize: true
  policy_kwargs: {net_arch: [64], activation_fn: nn.ReLU}

# It guesses, with half the episodes right, until it starts to look at the cue. With a third of this learning rate, or on the
# image with SmallCNN, some runs never start.
# Tuned, and measured.
MiniGrid-MemoryS7-v0:
  n_timesteps: 3e5
  n_envs: 32
  env_wrapper:
    - sb3_ext.envs.MiniGridView: {one_hot: true}
  policy: MultiInputGruPolicy
  n_steps: 32
  batch_size: 256
  n_epochs: 6
  ent_coef: 0.03
  learning_rate: lin_3e-3
  normalize: {norm_reward: false}
  policy_kwargs: {net_arch: [64], activation_fn: nn.ReLU}

# ppo_recurrent.yml's, with the rooms and the best return.
# Not tuned, and not measured.
ALE/MontezumaRevenge-v5:
  n_timesteps: 1e7
  n_envs: 16
  env_kwargs: {frameskip: 1}
  env_wrapper:
    - sb3_ext.envs.VisitedRooms
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {terminal_on_life_loss: false}
  callback:
    - sb3_ext.EpisodeStatsCallback: {keys: [visited_rooms, r]}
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

# The published settings; not run on the real tower. Pass --env-kwargs environment_filename:PATH and --vec-env subproc.
# Published, and not measured.
sb3_ext/ObstacleTower-v0:
  n_timesteps: 1e7
  n_envs: 32
  callback:
    - sb3_ext.EpisodeStatsCallback: {keys: [floor, r]}
  policy: MultiInputGruPolicy
  policy_kwargs: {memory_size: 512, features_extractor_kwargs: {cnn_output_dim: 512}, net_arch: []}
  n_steps: 512
  batch_size: 2048
  n_epochs: 8
  learning_rate: 1e-4
  clip_range: 0.1
  ent_coef: 0.001
