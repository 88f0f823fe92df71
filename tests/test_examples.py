import re
import runpy
import sys
from pathlib import Path

import pytest

from sb3_ext.core import registry

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "_entries", dict(registry.BUILT_IN))  # As in a new process.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), "2048"])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"return -?\d", capsys.readouterr().out)


def test_the_manual_quotes_the_outside_algorithm_as_it_is():
    source = " ".join((ROOT / "examples" / "softmax_ddpg.py").read_text().split())
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)
    assert len(blocks) == 4
    for block in blocks:
        assert " ".join(block.split()) in source
