"""Writes the manual's tables of what each algorithm supports and of the config keys, from the registry: `make tables`."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np

from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.entry import COMMON_SCHEDULES, Entry, class_from
from sb3_ext.core.ranges import CONFIG_RANGES
from sb3_ext.core.signatures import arguments_of
from sb3_ext.zoo.schema import RUN_KEYS, key_types

DOCS = Path(__file__).resolve().parents[1] / "docs"
GENERATED = re.compile(r"(<!-- Written by scripts/write_tables.py -->\n\n).*?(\n<!-- End of the table -->)", re.DOTALL)
_MOST_EXCEPTIONS = 3
OURS = [entry for entry in sorted(BUILT_IN.values(), key=lambda entry: entry.name) if entry.own is not None]
# Each column's heading, with an argument that asks for it. Some classes have an argument only to refuse it by name.
FEATURES: dict[str, tuple[str, object]] = {
    "[Several agents](agents.md)": ("agents", {"only": {"obs": ":", "action": ":"}}),
    "[Masks](games.md#action-masks)": ("action_masks", False),
    "[Recurrent policies](memory.md)": ("policy", "MlpGruPolicy"),
    "gSDE": ("use_sde", True),
    "[bf16](memory.md#mixed-precision)": ("precision", "bf16"),
    "[Prioritized replay](dqn-ddpg.md#dqn)": ("prioritized_replay", True),
    "[Data-parallel](distributed.md#data-parallel-training)": ("distributed", False),
}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))


def accepts(entry: Entry, argument: str, value: object) -> bool:
    cls = class_from(entry.source)
    arguments = arguments_of(cls)
    if argument not in arguments:
        return False
    needed = {
        "policy": "MlpPolicy",
        "env": "CartPole-v1" if entry.name in ("dqn", "option_a3c") else "Pendulum-v1",
        "buffer_size": 100,
        "demonstrations": [{"obs": np.ones((5, 3)), "acts": np.ones((4, 1)), "terminal": False}],
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            cls(**{name: each for name, each in needed.items() if name in arguments} | {argument: value})
    except (TypeError, ValueError):
        return False
    return True


def support_table() -> str:
    rows = (
        [
            f"`{entry.class_name}`",
            f"`{entry.name}`",
            ", ".join(entry.action_spaces),
            *("Yes" if accepts(entry, *request) else "" for request in FEATURES.values()),
        ]
        for entry in OURS
    )
    return table(["Class", "`--algo`", "Actions", *FEATURES], rows)


def names_of(entries: Sequence[Entry], among: Sequence[Entry]) -> str:
    others = [entry for entry in among if entry not in entries]
    if not others:
        return "All"
    if len(others) <= _MOST_EXCEPTIONS < len(entries):
        return f"All but {names_of(others, among)}"
    return ", ".join(f"`{entry.name}`" for entry in entries)


def allowed_values(key: str, entry: Entry) -> str:
    kind = key_types(class_from(entry.source))[key]
    if kind in (bool, bool | None):
        return "`true` or `false`"
    if get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(kind))
    return str(entry.ranges.get(key, CONFIG_RANGES.get(key, ""))).capitalize()


def config_row(key: str) -> list[str]:
    takers = [entry for entry in OURS if key in key_types(class_from(entry.source))]
    ((allowed, _),) = Counter(allowed_values(key, entry) for entry in takers).most_common(1)
    scheduled = [entry for entry in takers if key in (*COMMON_SCHEDULES, *entry.schedules, *entry.adjustable)]
    return [f"`{key}`", names_of(takers, OURS), allowed, "Yes" if scheduled == takers else names_of(scheduled, takers)]


def config_table() -> str:
    keys = {key for entry in OURS for key in key_types(class_from(entry.source))} - RUN_KEYS.keys()
    return table(["Key", "Taken by", "Usual values", "Takes a schedule"], map(config_row, sorted(keys)))


def pages() -> dict[Path, str]:
    """As they should be."""
    tables = {DOCS / "support.md": support_table(), DOCS / "config-keys.md": config_table()}
    return {path: GENERATED.sub(rf"\g<1>{text}\g<2>", path.read_text()) for path, text in tables.items()}


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
