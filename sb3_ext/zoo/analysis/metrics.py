"""What a plot shows, and which of a run's logs holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.core.log_keys import STEPS_COLUMN, named_key
from sb3_ext.zoo.analysis.curves import Curve, RunLogs

FINAL_SHARE = 0.1
_TITLES = {"return": "return", "success": "success rate", "length": "episode length"}
_EVALUATED = {"return": "results", "success": "successes", "length": "ep_lengths"}
_MONITORED = {"return": "r", "success": "is_success", "length": "l"}


@dataclass(frozen=True)
class Metric:
    """``return``, ``success``, ``length``, a key of ``progress.csv``, or another column of the Monitor files.

    :param agent: The agent or group whose return or logged value is read, instead of the team's.
    :param of_evaluations: Read the evaluations instead of the training episodes.
    """

    name: str = "return"
    agent: str | None = None
    of_evaluations: bool = False

    def __post_init__(self) -> None:
        if self.of_evaluations and self.name not in _TITLES:
            raise InputError(
                f"--evaluations goes with the metrics {', '.join(_TITLES)}, not with {self.name!r}. "
                "For a logged key such as eval/mean_reward, leave it out."
            )
        if self.agent is not None and self.name != "return" and "/" not in self.name:
            raise InputError(f"--agent goes with the return, or a key such as train/value_loss, not with {self.name!r}.")

    @property
    def title(self) -> str:
        """The label of the y axis."""
        title = self.name
        if self.name in _TITLES:
            title = f"{'Evaluation' if self.of_evaluations else 'Training'} {_TITLES[self.name]}"
        return title if self.agent is None else f"{title} of {self.agent}"

    @property
    def missing_part(self) -> str:
        """The noun for messages such as "The run has no ..."."""
        if self.agent is None and self.name in ("return", "length"):
            return "evaluation" if self.of_evaluations else "episode"
        return self.title[0].lower() + self.title[1:] if self.name in _TITLES else self.title

    @property
    def final_share(self) -> float:
        """The share of a run's steps over which its score is averaged. It is 0 for evaluations, where only the last counts."""
        return 0 if self.of_evaluations else FINAL_SHARE

    @property
    def _section_and_key(self) -> tuple[str, str]:
        """The first and the last part of the logged key ``section/<agent>/key``."""
        if self.name == "return":
            return ("eval", "mean_reward") if self.of_evaluations else ("rollout", "ep_rew_mean")
        section, _, key = self.name.partition("/")
        return section, key

    def curve(self, logs: RunLogs) -> Curve:
        """The run's curve, which is empty if the run has not logged this metric."""
        if self.agent is not None:
            section, key = self._section_and_key
            return logs.logged(named_key(section, self.agent, key))
        if self.of_evaluations:
            return logs.evaluations(_EVALUATED[self.name])
        if self.name == "return":
            return logs.returns
        column = _MONITORED.get(self.name, self.name)
        if column in logs.episode_keys:
            return logs.episodes(column)
        return logs.logged("rollout/success_rate" if self.name == "success" else self.name)

    def why_missing(self, runs: Sequence[RunLogs]) -> str:
        """What to tell the user if none of these runs has a value."""
        keys = sorted({key for logs in runs for key in logs.logged_keys})
        columns = sorted({key for logs in runs for key in logs.episode_keys} - {"r", "l", "t", STEPS_COLUMN})
        if self.agent is not None:
            section, key = self._section_and_key
            parts = [each.split("/") for each in keys]
            agents = [unquote(each[1]) for each in parts if each[::2] == [section, key]]
            choices = f"Choose from: {', '.join(agents)}." if agents else "None has it for any agent, so leave out --agent."
            return f"No run has logged {section}/{key} for an agent {self.agent!r}. {choices}"
        if self.name == "success":
            return 'No run has logged a success rate. It needs episodes whose last info has "is_success".'
        if self.name in _TITLES:
            return f"No run has an {self.missing_part} to plot yet."
        names = [*_TITLES, *columns, *keys]
        if self.name in names:
            return f"No run has logged a finite value of {self.name}."
        hint = nearest_hint(self.name, names)
        guess = f"{hint} " if hint.startswith("Did") else ""
        return f"No run has logged {self.name!r}. {guess}Choose from: {', '.join(names)}."
