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
    """A study stores its plan, and goes on with it even if a later release ships another config or space.

    :param asked: What the user gave, which a command that continues the study must repeat.
    :param start: The starting config, with its own ``n_timesteps``.
    :param budget: The steps of one training, or with ``seconds`` the most.
    :param n_seeds: The trainings of one trial.
    :param n_evaluations: The scores of one training, the final one included.
    :param seed: Of the episodes on which models are scored, and of the reruns.
    :param seconds: The time of one training, if the clock ends it.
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
        """That of one training, in words."""
        return f"{self.budget:,} steps" if self.seconds is None else f"{self.seconds:g} seconds"

    def config_with(self, sample: dict[str, Any]) -> dict[str, Any]:
        """The complete config for sampled settings."""
        return with_sample(self.start, sample, algorithm_class(self.algo))

    def to_text(self) -> str:
        """As YAML, which holds whatever a config can."""
        return dump_yaml({"format": FORMAT_VERSION, **asdict(self)}).decode()

    @classmethod
    def from_text(cls, text: str, source: str) -> "Plan":
        """The inverse of ``to_text``."""
        fields = parse_yaml(text, source)
        check_format(source, fields.pop("format"), FORMAT_VERSION)
        if "seconds" not in fields:  # Version 0.3.0 wrote it. Further trials must train as its own did.
            fields["start"] = {**getattr(algorithm_class(fields["algo"]), "_released_defaults", {}), **fields["start"]}
        return cls(**fields)
