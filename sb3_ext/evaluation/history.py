"""Reading ``evaluations.npz``, the file in which an ``EvalCallback`` keeps its results."""

from pathlib import Path

import numpy as np

from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.system.archives import check_unpacked_size


def read_evaluations(path: Path) -> dict[str, np.ndarray]:
    """The file's arrays by name. ``timesteps`` is ``(n_evaluations,)``, and ``results`` is ``(n_evaluations, n_episodes)``."""
    try:
        check_unpacked_size(path, path)
        with np.load(path) as saved:
            columns = dict(saved)
        timesteps = columns["timesteps"].astype(float)
        results = columns["results"].astype(float)
    except InputError:
        raise
    except Exception as error:  # What zipfile, zlib and NumPy raise depends on which bytes are wrong.
        raise DamagedFileError(str(path), error, is_model=False) from error
    if results.ndim != 2 or timesteps.shape != results.shape[:1]:
        raise DamagedFileError(str(path), "it has no row of results for each timestep", is_model=False)
    return columns
