"""Proxies, in this process, for simulators that run under another Python."""

import warnings
from functools import partial
from typing import Any, NoReturn, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_ext.core.errors import InputError
from sb3_ext.envs.foreign.interpreter import Host


class ForeignSimulator:
    """A proxy for an object in a ``Host``. It forwards method calls, and reads of attributes that are plain data.

    :param name: The simulator's name in error messages.
    :param recipe: A key of the host's ``BUILDERS``, and then that builder's arguments.
    """

    def __init__(self, host: Host, name: str, *recipe: Any) -> None:
        self._host = host
        self._name = name
        self._key = host.build(name, *recipe)

    def ask(self, request: str, *args: object) -> Any:
        """Run a method of ``sb3_ext_host.simulators.Simulator``."""
        return self._host.ask(self._name, self._key, request, *args)

    def call(self, method: str, /, *args: object, **kwargs: object) -> Any:
        """Call a method of the simulator itself."""
        return self.ask("call", method, args, kwargs)

    def has(self, name: str) -> bool:
        """Whether the simulator has the attribute, even if its value is not plain data."""
        return self.ask("get", name)[0] != "absent"

    def read(self, name: str, not_plain: type[Exception] = InputError) -> Any:
        """Read an attribute of the simulator. ``name`` may be dotted.

        :param not_plain: The exception to raise if the value cannot be sent.
        """
        kind, content = self.ask("get", name)
        if kind == "absent":
            raise AttributeError(f"{self._name} has no attribute {name!r}.")
        if kind == "not plain":
            raise not_plain(f"In {self._name}, {content}. Give the env a method that returns plain data, and call that.")
        return partial(self.call, name) if kind == "method" else content

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        attribute = self.read(name, AttributeError)
        if callable(attribute):
            vars(self)[name] = attribute  # Looking it up again would double the cost of a call.
        return attribute

    def close(self) -> None:
        """Close the simulator. Closing a host's last simulator ends the host."""
        self._host.release(self._key)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._name} runs under another Python, so it cannot be copied. Build another with make_vec_env.")


class _Resumable:
    """Gives the episode recorder the generators and the changed attributes of a simulator, which it cannot see itself."""

    _simulator: ForeignSimulator

    def state_dict(self) -> dict[str, Any]:
        return self._simulator.ask("capture")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._simulator.ask("restore", state)


class SimulatorState(_Resumable, gym.Wrapper):
    """Wraps the adapter of a foreign simulator, so that the recorder can replay the simulator's episodes."""

    def __init__(self, env: gym.Env, simulator: ForeignSimulator) -> None:
        super().__init__(env)
        self._simulator = simulator


class ForeignEnv(_Resumable, gym.Env):
    """A proxy for a registered env under another Python, without its ``TimeLimit``.

    Attributes that ``gym.Env`` does not define are read from the simulator and written to it.
    """

    def __init__(self, simulator: ForeignSimulator, env_id: str, kwargs: dict[str, Any]) -> None:
        description = simulator.ask("describe")
        vars(self).update(_simulator=simulator, _takes_seeds=description["takes_seeds"])
        self.observation_space = description["observation_space"]
        self.action_space = description["action_space"]
        self.metadata = {"render_modes": [], **description["metadata"]}
        self.render_mode = description["render_mode"]
        own_kwargs = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
        self.spec = EnvSpec(env_id, max_episode_steps=description["time_limit"], kwargs=own_kwargs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None and not self._takes_seeds:
            warnings.warn(
                f"The seed() of {self.spec and self.spec.id} takes no seed, so its episodes may not repeat. If its "
                "constructor takes one, pass that in env_kwargs.",
                stacklevel=1,
            )
        return self._simulator.call("reset", seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return self._simulator.call("step", action)

    def render(self) -> Any:
        return self._simulator.call("render")

    def close(self) -> None:
        self._simulator.close()

    def _is_own(self, name: str) -> bool:
        return name in vars(self) or hasattr(type(self), name) or name in ("observation_space", "action_space")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self._is_own(name):
            raise AttributeError(name)
        return self._simulator.read(name, AttributeError)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            self._simulator.ask("set", name, value)

    def has_wrapper_attr(self, name: str) -> bool:
        return self._is_own(name) or self._simulator.has(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if self._is_own(name) else self._simulator.read(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        is_set = force or self.has_wrapper_attr(name)
        if is_set:
            setattr(self, name, value)
        return is_set
