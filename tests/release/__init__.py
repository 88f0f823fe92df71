"""What each release offered, and the files that it wrote. ``python -m tests.release`` pins a new one.

Everything here reaches sb3_ext through its public surface alone, so that it holds however the code is arranged.
"""

from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = sorted(FIXTURES.glob("release-*"))


def read_yaml(path: Path) -> Any:
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def write_yaml(path: Path, data: Any) -> None:
    text = yaml.safe_dump(data, default_flow_style=None, sort_keys=False, width=120)
    path.write_text(text, encoding="utf-8")
