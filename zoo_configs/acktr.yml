# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The published rate, with normalisation.
# Not tuned, and not measured.
default: &default
  n_timesteps: 5e5
  n_envs: 8
  learning_rate: lin_0.25
  normalize: true

# Tuned, and measured.
CartPole-v1:
  <<: *default
  n_timesteps: 2e5

# With short rollouts, one seed in three drifts into a policy that never finds the goal.
# Tuned, and measured.
Acrobot-v1:
  n_timesteps: 2e5
  n_envs: 16
  normalize: true
  normalize_values: false  # Here and below, it was tuned on normalised rewards alone.
  desired_kl: 0.004
  n_critic_steps: 5
  critic_kfac_kwargs: {lr: 0.1}

# Tuned, and measured.
Pendulum-v1:
  <<: *default
  n_timesteps: 1e6
  n_steps: 32
  gamma: 0.95
  gae_lambda: 0.9
  normalize_advantage: true
  normalize_values: false
  ent_coef: 0.0

# Two optimisers. The steps are longer than the published ones, and so the critic needs fewer.
# With the usual deviation of 1, most cheetahs soon flip over, and then learn to crawl on their backs.
# Tuned, and measured.
HalfCheetah-v5: &adaptive
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  normalize: true
  gamma: 0.98
  gae_lambda: 0.95
  desired_kl: 0.01
  n_critic_steps: 10
  critic_kfac_kwargs: {lr: 0.1}
  policy_kwargs: {log_std_init: -2}

# Tuned, and measured.
Hopper-v5:
  <<: *adaptive
  normalize_values: false
  policy_kwargs: {log_std_init: 0}
  gamma: 0.995
  gae_lambda: 0.97
  desired_kl: 0.004

# The small, normalised frames of ppo.yml.
# Not tuned, and measured.
PongNoFrameskip-v4:
  n_timesteps: 8e5
  n_envs: 16
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {screen_size: 44}
  vec_env_wrapper:
    - stable_baselines3.common.vec_env.VecFrameStack: {n_stack: 4}
    - stable_baselines3.common.vec_env.VecTransposeImage
  normalize: {norm_reward: false}
  policy: CnnPolicy
  policy_kwargs: {normalize_images: false, features_extractor_kwargs: {features_dim: 256}}
  gamma: 0.98
  gae_lambda: 0.9
  learning_rate: lin_0.25
  ent_coef: 0.01

# The published settings. The wrapper skips frames, so the env must not.
# Published, and not measured.
atari:
  n_timesteps: 1e7
  n_envs: 32
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  learning_rate: lin_0.25
  normalize_values: false
  policy: CnnPolicy
  policy_kwargs: "dict(features_extractor_class=NarrowCNN, net_arch=[])"
