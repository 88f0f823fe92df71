"""What a study's trials have in common, so that their scores can be compared."""

from dataclasses import asdict, dataclass
from typing import Any

from sb3_ext.core.checks import check_format
from sb3_ext.core.registry import algorithm_class
from sb3_ext.zoo.search_space import Space, with_sample
from sb3_ext.zoo.yaml_file import dump_yaml, parse_yaml

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Plan:
    """The fixed terms of a study. The study stores them, and keeps them even if a later release ships another config.

    :param asked: The flags and config values that the user gave. A command that continues the study must repeat them.
    :param start: The starting config, with its own ``n_timesteps``.
    :param budget: The number of steps that a trial trains on each seed. With ``seconds``, it is only a limit.
    :param n_seeds: The number of seeds that a trial trains on.
    :param n_evaluations: The number of evaluations on each seed, the final one included.
    :param seed: The seed from which those of the evaluation episodes and of the reruns are derived.
    :param seconds: The training time on each seed, if the clock ends training.
    """

    asked: dict[str, Any]
    algo: str
    env: str
    start: dict[str, Any]
    space: Space
    budget: int
    n_seeds: int
    n_evaluations: int
    seed: int
    seconds: float | None = None

    @property
    def length(self) -> str:
        """The length of one training, in words."""
        return f"{self.budget:,} steps" if self.seconds is None else f"{self.seconds:g} seconds"

    def config_with(self, sample: dict[str, Any]) -> dict[str, Any]:
        """The complete config for sampled settings."""
        return with_sample(self.start, sample, algorithm_class(self.algo))

    def to_text(self) -> str:
        """The plan as YAML, which unlike JSON can hold any config."""
        return dump_yaml({"format": FORMAT_VERSION, **asdict(self)}).decode()

    @classmethod
    def from_text(cls, text: str, source: str) -> "Plan":
        """The inverse of ``to_text``."""
        fields = parse_yaml(text, source)
        check_format(source, fields.pop("format"), FORMAT_VERSION)
        if "seconds" not in fields:  # Version 0.3.0 wrote this plan, so new trials need that version's defaults.
            fields["start"] = {**getattr(algorithm_class(fields["algo"]), "_released_defaults", {}), **fields["start"]}
        return cls(**fields)
