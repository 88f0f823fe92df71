"""An algorithm as someone else's module would add it."""

from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import FloatSchedule

import sb3_ext


class CoolingFeatures(FlattenExtractor):
    pass


class CoolingPPO(sb3_ext.PPO):
    """PPO whose entropy bonus follows a schedule."""

    def __init__(self, policy, env, *, temperature: float = 0.01, patience: int = 1, note=None, **kwargs):
        self.temperature = temperature
        self.patience = patience
        self.note = note
        super().__init__(policy, env, **kwargs)

    def train(self):
        self.ent_coef = FloatSchedule(self.temperature)(self._current_progress_remaining) / self.patience
        super().train()


sb3_ext.register_algorithm(
    "cooling_ppo",
    CoolingPPO,
    ranges={"temperature": (0, 1), "patience": (1, None)},
    schedules=["temperature"],
    action_spaces=[spaces.Discrete],
    aliases=[CoolingFeatures],
    search_space={"temperature": {"low": 1e-3, "high": 0.1, "log": True}},
    config={"n_timesteps": 64, "n_steps": 16, "batch_size": 16, "n_epochs": 1, "temperature": "lin_0.05"},
)
