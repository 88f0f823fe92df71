"""A wrapper that lets an ordinary env publish its agents."""

import gymnasium as gym

from sb3_ext.spaces.agents import Agents
from sb3_ext.spaces.parts import flat_size
from sb3_ext.spaces.split import Split


class SplitAgents(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Publish ``agents`` as ``agent_specs``, so that a Dual algorithm needs no ``agents=``. The env behaves as before.

    :param agents: Maps each agent's name to its ``AgentSpec``, or to a dict of the same fields. The specs are checked against
        the env's spaces at once.
    """

    def __init__(self, env: gym.Env, agents: Agents) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, agents=agents)
        gym.Wrapper.__init__(self, env)
        self.agent_specs = Split(agents, env.observation_space, env.action_space).specs
        self.divided_observation_size = flat_size(env.observation_space)
