# Sections are keyed by env id. `default` serves any other env, and is not merged into the rest.

# The split comes from the env. SB3's settings, with normalisation.
# Not tuned, and not measured.
default:
  n_timesteps: 1e6
  n_envs: 8
  n_steps: 256
  normalize: true

# Tuned, and measured.
HalfCheetah-v5:
  <<: &cheetah
    n_timesteps: 1e6
    n_envs: 8
    n_steps: 256
    batch_size: 128
    n_epochs: 10
    gamma: 0.98
    gae_lambda: 0.92
    learning_rate: lin_5e-4
    normalize: true
    policy_kwargs: "dict(log_std_init=-1, activation_fn=nn.ReLU, ortho_init=False)"
  agents:
    back: {obs: "0:17", action: "0:3"}
    front: {obs: "0:17", action: "3:6"}

# Not tuned, and measured.
mamujoco/HalfCheetah-2x3: *cheetah

# A pair first settles on two words for the three landmarks, at a return of about -12, and may take long to find the third.
# Not tuned, and measured.
mpe2/simple_speaker_listener_v4:
  n_timesteps: 1e6
  n_envs: 16
  n_steps: 100
  batch_size: 400
  gamma: 0.95
  ent_coef: 0.01
  learning_rate: lin_2e-3
  normalize: true
  central_critic: true

# ppo.yml has the static form, with the same settings.
# Tuned, and measured.
sb3_ext/ScratchAssist-v0: &scratch
  n_timesteps: 5e5
  n_envs: 16
  n_steps: 200
  batch_size: 400
  n_epochs: 10
  gamma: 0.95
  gae_lambda: 0.9
  learning_rate: lin_1e-3
  normalize: true
  policy_kwargs: {log_std_init: -0.5}

# Not tuned, and measured.
sb3_ext/ScratchAssistTwoRobots-v0: *scratch

# Not tuned, and measured.
sb3_ext/ScratchAssistPeople-v0: *scratch

# For any id of Assistive Gym 1.0: the settings of its trainer, which is RLlib's PPO. That also has a KL penalty, and clips values.
# Published, and not measured.
assistive_gym-v1:
  n_timesteps: 1e7
  n_envs: 8
  n_steps: 200
  n_rollouts: 96
  batch_size: 128
  n_epochs: 50
  learning_rate: 5e-5
  clip_range: 0.3
  vf_coef: 1.0
  max_grad_norm: 1e9
  policy_kwargs: {net_arch: [100, 100]}

# For any id of Assistive Gym 0.1: the settings of its trainer, whose value loss has a factor of 1/2.
# Published, and not measured.
assistive_gym:
  n_timesteps: 1e7
  n_envs: 8
  n_steps: 200
  n_rollouts: 32
  batch_size: 200
  n_epochs: 10
  learning_rate: lin_3e-4
  vf_coef: 0.25
  clip_range_vf: 0.2
  normalize: true

# One policy plays both seats. Much entropy has it meet the positions that only a poor opponent brings about.
# Not tuned, and measured.
pettingzoo/tictactoe_v3: &game
  n_timesteps: 1e6
  n_envs: 64
  n_steps: 32
  batch_size: 256
  n_epochs: 4
  gamma: 1.0
  gae_lambda: 0.8
  ent_coef: 0.2
  learning_rate: lin_2e-3
  shared_weights: true
  self_play: {every: 50000, share: 0.2, max_size: 8}
  policy_kwargs: {net_arch: [128, 128], activation_fn: nn.ReLU}
  opponent: random

# With less entropy, self-play narrows to a few openings, and the policy misses threats elsewhere.
# Tuned, and measured.
pettingzoo/connect_four_v3:
  <<: *game
  n_timesteps: 2.6e6
  n_epochs: 2
  gamma: 0.9
  gae_lambda: 0.6
  ent_coef: {linear: [0.2, 0.12]}
  self_play: {every: 2e5, share: 0.2, max_size: 4}
  policy_kwargs: {features_extractor_class: BoardCNN, net_arch: [128], activation_fn: nn.ReLU}

# The entropy keeps the two policies from circling around the equilibrium, and past selves would only lead them away from it.
# Its weight starts high to stop the circling, and ends low since entropy also shifts the equilibrium.
# Tuned, and measured.
open_spiel/kuhn_poker:
  n_timesteps: 2e6
  n_envs: 64
  n_steps: 32
  batch_size: 512
  n_epochs: 2
  gamma: 1.0
  gae_lambda: 1.0
  ent_coef: {linear: [0.25, 0.05]}
  learning_rate: lin_1e-3
  normalize_advantage: false
  opponent: random

# The env's return is the agents' mean, so eating all the food gives 0.5.
# Not tuned, and measured.
Foraging-8x8-2p-2f-coop-v3:
  n_timesteps: 3e6
  n_envs: 64
  n_steps: 50
  batch_size: 640
  n_epochs: 4
  gamma: 0.95
  ent_coef: 0.01
  learning_rate: lin_2e-3
  normalize: true
  shared_weights: true
  policy_kwargs: {net_arch: [128, 128], activation_fn: nn.ReLU}
