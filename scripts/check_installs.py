"""Installs the package as users do, in bare environments outside the checkout, and trains with it.

core     the wheel and then the Git repository, with the core dependencies alone
extras   each extra alone on top of those, with one of its envs
oldest   the oldest versions that pyproject.toml allows, torch aside, under the tests
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TORCH = next(line for line in (ROOT / "constraints.txt").read_text().splitlines() if line.startswith("torch=="))

TEAM = """
import sb3_ext
agents = {"a": {"obs": "0:3", "action": [0]}}
model = sb3_ext.DualPPO("MlpPolicy", "Pendulum-v1", agents=agents, n_steps=64).learn(128)
assert model.active_backend == "tuned" and "site-packages" in sb3_ext.__file__, sb3_ext.__file__
"""
BRIEFLY = "-n 16 --eval-freq -1 --verbose 0 -params n_envs:1 n_steps:16"
EXTRAS = {
    "robotics": f"train --algo a2c --env FetchReach-v4 {BRIEFLY}",
    "multiagent": f"train --algo dual_a2c --env mpe2/simple_spread_v4 {BRIEFLY}",
    "games": f"train --algo dual_a2c --env open_spiel/kuhn_poker {BRIEFLY}",
    "atari": f"train --algo a2c --env ALE/Pong-v5 {BRIEFLY}",
    "panda": f"train --algo a2c --env PandaReach-v3 {BRIEFLY}",
    "minigrid": f"train --env MiniGrid-MemoryS7-v0 {BRIEFLY} batch_size:16",
    "dm-control": f"train --algo a2c --env dm_control/cartpole-swingup-v0 {BRIEFLY}",
    "myo": f"train --algo a2c --env myoLegWalk-v0 {BRIEFLY}",
    "l2m": f"train --algo a2c --env L2M2019-v0 {BRIEFLY}",
    "zoo": "zoo train --algo acktr --env CartPole-v1 -n 160 --eval-freq -1 --verbose 0",
    "wandb": f"train --algo a2c --env CartPole-v1 --track {BRIEFLY}",
    "all": f"train --algo dual_a2c --env mamujoco/HalfCheetah-2x3 {BRIEFLY}",
}
# These have no env of their own.
IMPORTS = {
    "onnx": "import sb3_ext; sb3_ext.export(sb3_ext.PPO('MlpPolicy', 'CartPole-v1'), 'pole.onnx')",
    "demos": "import pyarrow.ipc, minari.dataset._storages.hdf5_storage",
    "postgres": "import psycopg",
}


class Environment:
    """A virtual environment in a folder of its own, which is also where its programs run."""

    def __init__(self, folder: Path, on_top_of: "Environment | None" = None) -> None:
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        if on_top_of is not None:
            (self.packages / "core.pth").write_text(f"{on_top_of.packages}\n")

    def run(self, program: str, *arguments: object, cwd: Path | None = None) -> None:
        print(f"[{self.folder.name}] {program} {' '.join(map(str, arguments)).strip().splitlines()[0]}", flush=True)
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline"}
        subprocess.run(
            [self.folder / "bin" / program, *map(str, arguments)], cwd=cwd or self.folder, env=variables, check=True
        )

    def install(self, *requirements: object) -> None:
        """Only torch is pinned, since other builds of it are gigabytes."""
        self.pip("install", "--no-compile", TORCH, *requirements)

    def pip(self, *arguments: object) -> None:
        self.run("pip", "--quiet", "--disable-pip-version-check", *arguments)


def with_wheel(scratch: Path) -> tuple[Environment, Path]:
    environment = Environment(scratch / "core")
    environment.pip("wheel", "--no-deps", "--wheel-dir", scratch, ROOT)
    (wheel,) = scratch.glob("*.whl")
    environment.install(wheel)
    return environment, wheel


def check_core(scratch: Path) -> None:
    environment, _ = with_wheel(scratch)
    for source in ("wheel", "repository"):
        if source == "repository":
            environment.install("--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        environment.run("sb3-ext", "train", "--env", "Pendulum-v1", "-n", 2048, "--verbose", 0)
        environment.run("python", "-W", "ignore", "-c", TEAM)


def check_extras(scratch: Path) -> None:
    if untried := PROJECT["optional-dependencies"].keys() - {*EXTRAS, *IMPORTS, "dev"}:
        sys.exit(f"Add {sorted(untried)} to this script.")
    core, wheel = with_wheel(scratch)
    for extra in (*EXTRAS, *IMPORTS):
        environment = Environment(scratch / extra, on_top_of=core)
        environment.install(f"{wheel}[{extra}]")
        environment.run("python", *(["-m", "sb3_ext", *EXTRAS[extra].split()] if extra in EXTRAS else ["-c", IMPORTS[extra]]))
        shutil.rmtree(environment.folder)


def oldest_pins() -> list[str]:
    """Each lower bound of the core and of the extras that the tests use, as a pin."""
    extras = (own for name, own in PROJECT["optional-dependencies"].items() if name not in ("myo", "l2m", "dev"))
    bounds = (re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", each) for own in (PROJECT["dependencies"], *extras) for each in own)
    oldest: dict[str, str] = {}
    for name, version in (match.groups() for match in bounds if match and match[1] != "torch"):
        oldest[name] = max(version, oldest.get(name, "0"), key=lambda text: [*map(int, text.split("."))])
    return [f"{name}=={version}" for name, version in oldest.items()]


def check_oldest(scratch: Path, tests: list[str]) -> None:
    (pins := scratch / "oldest.txt").write_text("\n".join(oldest_pins()))
    environment = Environment(scratch / "oldest")
    environment.install("--constraint", pins, f"{ROOT}[all,zoo,wandb,postgres]", "pytest", "pytest-xdist")
    environment.run("pytest", "-q", "-n", "auto", "--maxprocesses", 4, "--ignore", "tests/test_imitation.py", *tests, cwd=ROOT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=("core", "extras", "oldest"))
    parser.add_argument("tests", nargs="*", help="for oldest: the test files, if not all")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        checks = {"core": check_core, "extras": check_extras, "oldest": lambda scratch: check_oldest(scratch, args.tests)}
        checks[args.check](Path(folder))


if __name__ == "__main__":
    main()
