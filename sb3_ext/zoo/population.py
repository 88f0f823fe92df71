"""The members of a partner pool, taken from finished runs."""

from collections.abc import Sequence
from pathlib import Path

from sb3_ext.core.errors import InputError
from sb3_ext.persistence.checkpoint_names import list_checkpoints, steps_of
from sb3_ext.zoo.played_model import is_zip, zip_of
from sb3_ext.zoo.run_folder import RunFolder


def population_of(paths: Sequence[Path]) -> list[Path]:
    """The zips for a pool. A run folder gives an early, a middle and its final model, as in fictitious co-play."""
    members = []
    for path in paths:
        if not is_zip(path):
            members += _stages_of(path)
        else:
            members.append(path if path.suffix == ".zip" else Path(f"{path}.zip"))
    return [member.absolute() for member in members]


def _stages_of(run: Path) -> list[Path]:
    if not RunFolder.open(run).is_finished():
        raise InputError(f"{run} has not finished. Resume it first, or pass some of its zips.")
    checkpoints = list_checkpoints(run)[::-1]
    # The last checkpoint is the final model. By default a run keeps only its newest ones, which would be much alike.
    if len(checkpoints) < 3 or 3 * steps_of(checkpoints[0]) > steps_of(checkpoints[-1]):
        raise InputError(
            f"{run} has no checkpoints from early in its run. Train it with a --save-freq of a tenth of its steps, or pass "
            "the zips that you want."
        )
    halfway = steps_of(checkpoints[-1]) / 2
    middle = min(checkpoints[1:-1], key=lambda checkpoint: abs(steps_of(checkpoint) - halfway))
    return [checkpoints[0], middle, zip_of(run)]
