site_name: sb3_ext
site_description: Algorithms that Stable-Baselines3 lacks, as drop-in subclasses
strict: true
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
extra_javascript:
  - https://cdnjs.cloudflare.com/ajax/libs/mathjax/3.2.2/es5/tex-chtml.min.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - Getting started: index.md
  - Which algorithm: support.md
  - Tutorials:
      - From your env to a robot: own-env.md
      - A robot for strangers: strangers.md
      - A board game by self-play: board-game.md
  - Coming from SB3: sb3.md
  - Coming from RL Zoo: rl-zoo.md
  - Upgrading from 0.3.0: upgrading.md
  - Algorithms:
      - PPO, A2C and their Dual forms: algorithms.md
      - Agents and envs: agents.md
      - Teams and partners: teams.md
      - DualSAC: dual-sac.md
      - Games: games.md
      - Assistive tasks: assistive.md
      - Memory, pixels and precision: memory.md
      - ACKTR and K-FAC: acktr.md
      - GAIL and cloning: imitation.md
      - GAC: gac.md
      - SAC, TD3 and TQC: sac.md
      - DQN and DDPG: dqn-ddpg.md
      - OptionA3C: options.md
      - Your own algorithm: extending.md
  - Running:
      - Callbacks: callbacks.md
      - Saving and resuming: resuming.md
      - Export to ONNX: export.md
      - Opening a stranger's model: safe-loading.md
      - Command line and configs: cli.md
      - Experiments: experiments.md
      - Figures and tables: figures.md
      - Schedules and curricula: schedules.md
      - Tuning: tuning.md
      - Using every core: cores.md
      - Simulators under another Python: old-simulators.md
      - Gymnasium's vector envs: vector-envs.md
      - Several machines: distributed.md
  - Reference:
      - Results: results.md
      - Config keys: config-keys.md
      - Logged keys: logs.md
      - Limits: limits.md
      - File formats: formats.md
      - Architecture: architecture.md
      - API: api.md
