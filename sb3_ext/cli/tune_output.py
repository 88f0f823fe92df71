"""What ``tune`` prints."""

import shlex

from optuna.trial import FrozenTrial
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from sb3_ext.cli.tables import brief, print_table
from sb3_ext.zoo.tuning.report import settings_of, state_of
from sb3_ext.zoo.tuning.search import Candidate, ranked_trials
from sb3_ext.zoo.tuning.study import Study, is_spent

_N_SHOWN = 5


class StudyProgress:
    """Prints a line for each trial that ends, and on a terminal a progress bar below the lines."""

    def __init__(self, study: Study, n_trials: int, is_quiet: bool, has_bar: bool) -> None:
        self._study = study
        self._n_trials = n_trials
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._say = (lambda _: None) if is_quiet else console.print
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        self._bar = Progress(*columns, console=console, transient=True, disable=not (has_bar and console.is_terminal))
        n_spent = self._count_spent()
        plan = study.plan
        self._trials = self._bar.add_task("Trials", total=n_trials, completed=n_spent)
        self._reruns: TaskID | None = None
        self._say(f"{n_spent} of {n_trials} trials of {plan.length} are done in {study.place}.")
        self._say(f"Searching {', '.join(plan.space)}.")
        self._bar.start()

    def _count_spent(self) -> int:
        return sum(map(is_spent, self._study.trials()))

    def show_trial(self, trial: FrozenTrial) -> None:
        """Print the result of a trial that has ended."""
        n_spent = self._count_spent()
        best = ranked_trials(self._study)[:1]
        line = f"[{n_spent}/{self._n_trials}] Trial {trial.number} {state_of(trial)}: "
        line += trial.user_attrs.get("message") or brief(trial.value)
        self._say(line + "".join(f" (best: {brief(each.value)}, trial {each.number})" for each in best))
        self._bar.update(self._trials, completed=n_spent)

    def show_reruns(self, n_done: int, total: int) -> None:
        """Show that ``n_done`` of the finalists' ``total`` reruns have ended."""
        if self._reruns is None:
            self._say(f"Rerunning the finalists and the starting config on unseen seeds: {total - n_done} trainings.")
            self._reruns = self._bar.add_task("Reruns", total=total)
        self._bar.update(self._reruns, completed=n_done)

    def close(self) -> None:
        """Remove the progress bar."""
        self._bar.stop()


def print_results(study: Study, candidates: list[Candidate], winner: Candidate, with_tables: bool, flags: list[str]) -> None:
    """Print the best trials, the reruns, and the ``train`` command for the winner, with ``flags`` added to it."""
    plan = study.plan
    best = ranked_trials(study)[:_N_SHOWN]
    if with_tables:
        settings = [[name, *(settings_of(trial)[name] for trial in best)] for name in plan.space]
        header = ["trial", *(str(trial.number) for trial in best)]
        print_table("The best trials", header, [["score", *(trial.value for trial in best)], *settings])
        rows = [
            [each.name, each.mean, ", ".join("failed" if score is None else brief(score) for score in each.scores)]
            for each in sorted(candidates, key=lambda each: -each.mean)
        ]
        print_table("On unseen seeds", ["", "mean", "seeds"], rows)
    best_config = study.place.folder / "best.yml"
    command = ["sb3-ext", "train", "--algo", plan.algo, "--env", plan.env, *flags, "-conf", str(best_config)]
    print(f"The winner is {winner.name}, with {brief(winner.mean)}. Train it with: {shlex.join(command)}")
