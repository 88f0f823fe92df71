"""The manual's reference tables say what the code does."""

import re
import runpy
from pathlib import Path

import yaml

from sb3_ext.zoo.schema import RUN_KEYS

ROOT = Path(__file__).parents[1]


def test_the_generated_tables_are_current():
    for path, content in runpy.run_path(str(ROOT / "scripts/write_tables.py"))["pages"]().items():
        assert path.read_text() == content, "Run `make tables`."


def test_every_key_of_a_run_is_explained():
    page = (ROOT / "docs/config-keys.md").read_text()
    assert [key for key in RUN_KEYS if f"`{key}`" not in page] == []


def test_every_logged_key_is_explained():
    source = "".join(path.read_text() for path in (ROOT / "sb3_ext").rglob("*.py"))
    keys = set(re.findall(r'record(?:_mean)?\("(\w+/\w+)"', source))
    for pinned in (ROOT / "tests/fixtures").glob("release-*/log_keys.yml"):
        keys |= {key for own in yaml.safe_load(pinned.read_text()).values() for key in own if key.count("/") == 1}
    page = (ROOT / "docs/logs.md").read_text()
    assert len(keys) > 40
    assert sorted(key for key in keys if f"`{key}`" not in page) == []
