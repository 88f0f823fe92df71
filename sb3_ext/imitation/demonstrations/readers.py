"""Reading demonstration files of this and other libraries. The format is detected from the content, and no code in it runs."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th

from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.envs.catalog import install_hint
from sb3_ext.imitation.demonstrations import npz
from sb3_ext.imitation.demonstrations.episodes import Episode, EpisodeError
from sb3_ext.system.archives import check_unpacked_size

_END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"
_KINDS = "a file of `sb3-ext record`, imitation's folder or .npz, a .pt file, or a Minari dataset"


def locate(name: str | os.PathLike[str]) -> Path:
    """Resolve ``name`` as a path, or else as the id of a local Minari dataset."""
    minari_root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    path = Path(name).expanduser()
    if path.exists():
        return path.absolute()
    if (minari_root / path / "data/metadata.json").is_file():
        return minari_root / path
    raise FileNotFoundError(f"There are no demonstrations at {os.fspath(name)}. Pass {_KINDS} that is on this machine.")


def read_episodes(path: Path) -> Iterator[Any]:
    """The episodes at ``path``, not yet checked."""
    try:
        yield from _read_folder(path) if path.is_dir() else _read_file(path)
    except (InputError, ImportError, PermissionError):
        raise
    except Exception as error:  # What each library raises depends on which bytes are wrong.
        raise DamagedFileError(str(path), f"{type(error).__name__}: {error}", is_model=False) from error


def _read_file(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        check_unpacked_size(path, path)
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if all(member.endswith(".npy") for member in members):
            with np.load(path, allow_pickle=False) as arrays:
                yield from npz.episodes_in(arrays, str(path))
            return
        if "data" in members:
            raise InputError(f"{path} holds a model. Record demonstrations from its run with `sb3-ext record`.")
    yield from _read_torch(path)


def _read_torch(path: Path) -> Iterator[Episode]:
    """The padded tensors of ikostrikov/pytorch-a2c-ppo-acktr-gail."""
    try:
        data = th.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError):
        raise InputError(
            f"{path} is damaged, of another kind, or holds pickled objects, which are never read. Pass {_KINDS}."
        ) from None
    for field in ("states", "actions", "lengths"):
        if not isinstance(data, dict) or not isinstance(data.get(field), th.Tensor):
            raise InputError(f"{path} has no tensor {field!r}. Save a dict of states, actions and lengths.")
        if len(data[field]) != len(data["states"]):
            raise InputError(f"{path} has {field} of {len(data[field])} episodes, but states of {len(data['states'])}.")
    states, actions = (data[field].detach().numpy() for field in ("states", "actions"))
    longest = min(states.shape[1], actions.shape[1])
    for number, length in enumerate(data["lengths"].tolist()):
        if not 0 <= length <= longest or length % 1:
            raise EpisodeError(number, "lengths", f"says {length}, but {path} has room for {longest} steps. Correct it.")
        # The format has no final observation, so the previous one is repeated. An episode with padding counts as terminal.
        rows = np.arange(length + 1, dtype=int).clip(0, max(int(length) - 1, 0))
        rews = data["rewards"][number, : int(length)].numpy() if isinstance(data.get("rewards"), th.Tensor) else None
        yield Episode(states[number, rows], actions[number, : int(length)], length < longest, rews)


def _read_folder(folder: Path) -> Iterator[Any]:
    if (folder / "state.json").is_file():
        for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]:
            yield from _read_arrow(folder / Path(shard["filename"]).name)
    elif data := next((each for each in (folder / "data", folder) if (each / "metadata.json").is_file()), None):
        yield from _read_minari(data)
    else:
        raise InputError(f"{folder} holds no demonstrations. Pass {_KINDS}.")


def _require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Reading {purpose} needs {module}, which cannot be imported ({error}). {install_hint('demos')}"
        ) from error


def _read_arrow(path: Path) -> Iterator[dict[str, Any]]:
    """Read one shard of the imitation library's folder. Its ``infos`` are skipped, since decoding jsonpickle runs code."""
    ipc = _require("pyarrow.ipc", "imitation's folders")
    with path.open("rb") as file:
        file.seek(-len(_END_OF_ARROW_STREAM), os.SEEK_END)
        if file.read() != _END_OF_ARROW_STREAM:  # A stream that is cut between two batches would only seem shorter.
            raise EOFError(f"{path.name} ends early")
    names = ipc.open_stream(str(path)).schema.names
    wanted = [index for index, name in enumerate(names) if name in Episode._fields]
    for batch in ipc.open_stream(str(path), options=ipc.IpcReadOptions(included_fields=wanted)):
        batch.validate(full=True)
        for row in range(len(batch)):
            yield {name: _from_arrow(batch[name][row]) for name in batch.schema.names}


def _from_arrow(cell: Any) -> Any:
    """View nested Arrow lists as one array. Ragged or null data becomes Python lists, which ``checked_episode`` refuses."""
    values = getattr(cell, "values", None)
    if values is None:
        return cell.as_py()
    shape = [len(values)]
    while hasattr(values, "value_lengths") and len(values):
        shortest, longest = _require("pyarrow.compute", "imitation's folders").min_max(values.value_lengths()).values()
        if shortest != longest or values.null_count:
            return cell.as_py()
        shape.append(longest.as_py())
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _read_minari(folder: Path) -> Iterator[SimpleNamespace]:
    metadata = json.loads((folder / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise InputError(
            f"{folder} does not state its spaces, so Minari would import and build the env that it names. "
            "If you trust it, pass minari.load_dataset(...) instead."
        )
    storage = _require("minari.dataset.minari_storage", "a Minari dataset").MinariStorage.read(folder)
    for episode in storage.get_episodes(range(storage.total_episodes)):
        yield SimpleNamespace(**{**episode, "infos": None})
