"""Simulators that the extra `dev` leaves out on newer Pythons. On the others, a missing one fails its tests."""

import sys
from importlib.util import find_spec

import pytest

# An id's prefix, with its package and the first Python for which that has no wheel.
_WITHOUT_WHEELS = {"dm_control/": ("dm_control", (3, 13)), "Panda": ("panda_gym", (3, 12))}


def skip_if_unavailable(env_id):
    for prefix, (package, first_python) in _WITHOUT_WHEELS.items():
        if str(env_id).startswith(prefix) and sys.version_info >= first_python and find_spec(package) is None:
            pytest.skip(f"{package} has no wheel for this Python.")
