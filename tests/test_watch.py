"""Changes to nested objects are found, and made again to their twins."""

import enum
import threading
from collections import Counter, defaultdict, deque
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th

from sb3_ext.core import objects, plain_data
from sb3_ext.core.plain_data import is_plain
from sb3_ext.core.watch import Watch
from tests.helpers import assert_same


def carry_over(build, change):
    """A changed object, its restored twin, and the names of what did not come back."""
    original, twin = build(), build()
    watch, twins_watch = Watch({0: original}), Watch({0: twin})
    change(original)
    changes = plain_data.decode(*plain_data.encode([tuple(each) for each in watch.changes(is_thorough=True)]))
    twins_watch.restore(changes)
    return original, twin, twins_watch.unrestored(changes)


def random_value(rng, depth):
    kinds = ["number", "text", "none", "array", "large array"] + ["list", "dict", "tuple", "long list"] * (depth > 0)
    match rng.choice(kinds):
        case "number":
            return int(rng.integers(3))
        case "text":
            return str(rng.integers(3))
        case "array":
            return rng.random(rng.integers(3))
        case "large array":
            return rng.random(3000)
        case "long list":
            return rng.random(300).tolist()
        case "dict":
            return {f"key {key}": random_value(rng, depth - 1) for key in rng.permutation(4)[: rng.integers(4)]}
        case "list" | "tuple" as kind:
            items = [random_value(rng, depth - 1) for _ in range(rng.integers(4))]
            return items if kind == "list" else tuple(items)
    return None


def mutate(value, rng):
    if isinstance(value, np.ndarray):
        value[:1] += 1
        return
    keys = list(value) if isinstance(value, dict) else list(range(len(value)))
    key = keys[rng.integers(len(keys))] if keys else None
    if key is not None and isinstance(value[key], (dict, list, tuple, np.ndarray)) and rng.random() < 0.7:
        mutate(value[key], rng)
    elif isinstance(value, tuple):
        return
    elif key is not None and rng.random() < 0.3:
        del value[key]
    elif key is not None and rng.random() < 0.6:
        value[key] = random_value(rng, 2)
    elif isinstance(value, dict):
        value[f"key {rng.integers(6)}"] = random_value(rng, 2)
    else:
        value.append(random_value(rng, 2))


@pytest.mark.parametrize("seed", range(150))
def test_any_changes_to_plain_data_come_back_through_a_chain_of_twins(seed):
    rng = np.random.default_rng(seed)
    first = SimpleNamespace(**{name: random_value(rng, 3) for name in "abc"})
    holder = deepcopy(first)
    watch = Watch({0: holder})
    for _ in range(3):
        for _ in range(rng.integers(1, 6)):
            mutate(vars(holder), rng)
            watch.changes(is_thorough=rng.random() < 0.3)
        changes = plain_data.decode(*plain_data.encode([tuple(each) for each in watch.changes(is_thorough=True)]))
        twin = deepcopy(first)
        watch = Watch({0: twin})
        watch.restore(changes)
        assert repr(sorted(vars(twin).items())) == repr(sorted(vars(holder).items()))
        assert_same(vars(twin), vars(holder))
        assert watch.unrestored(changes) == []
        holder = twin


@dataclass(frozen=True)
class Frozen:
    values: list


@dataclass(slots=True)
class Slotted:
    level: int = 0


def test_collections_generators_tensors_and_objects_come_back_as_what_they_were():
    def build():
        return SimpleNamespace(
            counts=Counter(a=1),
            lists=defaultdict(list),
            seen={1},
            recent=deque([1], maxlen=2),
            rng=np.random.default_rng(0),
            tensor=th.zeros(2),
            parts=[Frozen([1]), Slotted()],
        )

    def change(holder):
        holder.counts.update("ab")
        holder.lists["x"].append(3)
        holder.seen.add((2, 3))
        holder.recent.extend([2, 3])
        holder.rng.random()
        holder.tensor += 1
        holder.parts[0].values.append(2)
        holder.parts[1].level = 4

    original, twin, lost = carry_over(build, change)
    assert twin.rng.random() == original.rng.random()
    del twin.rng, original.rng
    assert (repr(twin), lost) == (repr(original), [])


def test_what_was_shared_stays_shared_and_a_constant_is_not_written_into():
    def build():
        memory, start, tasks = np.zeros(4), np.zeros(2), [Slotted(1), Slotted(2)]
        return SimpleNamespace(memory=memory, view=memory[:2], start=start, position=start, tasks=tasks, task=tasks[0])

    def change(holder):
        holder.view[:] = 7
        holder.position = holder.position + 1
        holder.task = holder.tasks[1]

    _, twin, lost = carry_over(build, change)
    assert (twin.memory.tolist(), twin.view.base is twin.memory) == ([7, 7, 0, 0], True)
    assert (twin.start.tolist(), twin.position.tolist()) == ([0, 0], [1, 1])
    assert (twin.task is twin.tasks[1], lost) == (True, [])


class Stage(enum.Enum):
    EASY = 1
    HARD = 2


def test_what_is_not_plain_data_is_named_if_it_changed():
    def build():
        parts = {"stage": Stage.EASY, "lock": threading.Lock(), "shape": lambda x: x, "same": Stage.EASY}
        holder = SimpleNamespace(parts=parts, network=th.nn.LayerNorm(1), config=Frozen([1]), rebuilt=Frozen([1]))
        holder.itself = holder
        return holder

    def change(holder):
        holder.parts.update(stage=Stage.HARD, shape=lambda x: 2 * x)
        holder.network.bias.data += 1
        holder.config = Frozen([2])
        holder.rebuilt = Frozen([1])

    names = ["parts['stage']", "parts['shape']", "network", "config"]
    assert carry_over(build, change)[2] == [f"SimpleNamespace.{name}" for name in names]


def test_a_quick_look_does_not_read_what_is_large_and_constant(monkeypatch):
    holder = SimpleNamespace(terrain=np.ones(10**6), table=list(range(10**4)), config={"map": np.ones(10**5), "level": 1})
    watch = Watch({0: holder})
    holder.config["level"] = 2
    assert [tuple(change)[:3] for change in watch.changes(is_thorough=True)] == [((0, "config", "level"), "set", 2)]
    monkeypatch.setattr(objects, "zlib", None)
    assert len(watch.changes(is_thorough=False)) == 1


def test_a_new_frozen_parameter_is_reported_as_lost_and_does_not_break_the_encoding():
    owner = SimpleNamespace(weight=None)
    watch = Watch({"owner": owner})
    owner.weight = th.nn.Parameter(th.ones(2), requires_grad=False)
    changes = watch.changes(is_thorough=True)
    assert [change.how for change in changes] == ["lost"]
    assert is_plain([tuple(change) for change in changes])
