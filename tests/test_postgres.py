"""One study shared by several commands, on a real PostgreSQL server on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import optuna
import psutil
import pytest
import sqlalchemy

from sb3_ext.cli import main
from sb3_ext.system.passwords import without_password
from sb3_ext.zoo.tuning.postgres import AdvisoryLock, engine_arguments
from tests.helpers import start_command
from tests.ranks import free_port
from tests.test_cli import in_empty_folder  # noqa: F401
from tests.test_tune import LEVEL, write_config

PASSWORD = "s3cr@t:p/w"


def server_programs():
    folders = [Path(sys.prefix, "postgres/bin"), *Path("/usr/lib/postgresql").glob("*/bin"), *map(Path, os.get_exec_path())]
    if (folder := next((each for each in folders if (each / "initdb").exists()), None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "There is no PostgreSQL server. `make test` installs one if it can."
        )
    return folder


@pytest.fixture(scope="module")
def url():
    programs, port = server_programs(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}  # The server refuses to run as root.
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, "nobody")
        setup = [
            "-D",
            f"{folder}/data",
            "-U",
            "tuner",
            "-A",
            "scram-sha-256",
            f"--pwfile={folder}/password",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([programs / "initdb", *setup], check=True, stdout=subprocess.DEVNULL, **user)
        control = [programs / "pg_ctl", "-D", f"{folder}/data", "-l", f"{folder}/log", "-w"]
        subprocess.run([*control, "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start"], check=True, **user)
        yield f"postgresql://tuner:{PASSWORD}@127.0.0.1:{port}/postgres"
        subprocess.run([*control, "-m", "immediate", "stop"], check=True, **user)


def assert_no_password(*texts):
    files = [path.read_bytes().decode(errors="replace") for path in Path().rglob("*") if path.is_file()]
    assert not [text for text in (*texts, *files) if "s3cr" in text or ":p/w" in text]


def test_four_workers_of_which_one_is_killed_finish_exactly_the_budget(url, capfd):
    write_config(fault="wait")
    # A folder each, as on four hosts, so that no file can keep them in step.
    workers = [
        start_command(*LEVEL.split(), "--n-trials", 12, "--pruner", "none", "--storage", url, "-f", f"host{n}")
        for n in range(4)
    ]
    try:
        deadline = time.monotonic() + 200
        while len(list(Path().glob("waiting_*"))) < 4:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        doomed = [victim := psutil.Process(workers[0].pid), *victim.children(recursive=True)]
        for process in doomed:
            process.kill()
        Path("repaired").touch()
        for worker in workers:
            worker.join(200)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL, 0, 0, 0]
    trials = optuna.load_study(study_name="Level-v0", storage=engine_arguments(url)[0]).trials
    (killed,) = (each for each in trials if each.state.name != "COMPLETE")
    (retry,) = (each for each in trials if "retry_of" in each.user_attrs)
    assert (killed.user_attrs["owner"]["pid"], retry.user_attrs["retry_of"]) == (victim.pid, killed.number)
    assert (len(trials), retry.params) == (13, killed.params)
    assert sorted(Counter(each.user_attrs["config"] for each in trials).values()) == [1] * 11 + [2]
    assert len({Path(f"host{n}/ppo/study_Level-v0/best.yml").read_text() for n in (1, 2, 3)}) == 1
    assert (
        main(
            [
                "train",
                "--env",
                "Level-v0",
                "--gym-packages",
                "tests.tuning_envs",
                "-n",
                "8",
                "--trial-id",
                str(retry.number),
                "--storage",
                url,
            ]
        )
        == 0
    )
    assert_no_password(*capfd.readouterr())


def test_the_lock_excludes_other_connections(url):
    inside, overlaps = [], []

    def take_turns():
        lock = AdvisoryLock(url)
        for _ in range(5):
            with lock:
                inside.append(1)
                time.sleep(0.01)
                overlaps.append(len(inside) > 1)
                inside.pop()

    threads = [threading.Thread(target=take_turns) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps == [False] * 15


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda url: url.rpartition(":")[0] + f":{free_port()}/postgres", "refused"),
        (lambda url: url.replace("p/w", "p/w2"), "password authentication failed"),
        (lambda url: url.replace("postgresql:", "postgres:") + "2", 'database "postgres2" does not exist'),
    ],
)
def test_a_database_that_cannot_be_used_gives_one_line_without_the_password(url, spoil, cause, capsys):
    write_config()
    assert main([*LEVEL.split(), "--storage", spoil(url)]) == 2
    errors = capsys.readouterr().err
    assert (len(errors.splitlines()), cause in errors) == (1, True), errors
    assert_no_password(errors)


def test_a_misspelt_flag_does_not_echo_the_password(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--storag", f"postgresql://tuner:{PASSWORD}@127.0.0.1/db"])
    assert_no_password(capsys.readouterr().err)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me@corp:s3cr@t@h/db",
        "postgresql:/me:s3cr@h/db",
        "postgres://h:1/db?user=me&password=a@s3cr",
        "postgres://h?sslpassword=s3cr",
    ],
)
def test_a_password_is_hidden_in_any_form_of_url(url):
    assert "s3cr" not in without_password(f"--storage={url}")
    if "://" in url:
        parsed = sqlalchemy.make_url(engine_arguments(url)[0])
        assert parsed.host == "h"
    else:
        write_config()
        assert main([*LEVEL.split(), "--storage", url]) == 2
        assert [each.name for each in Path().iterdir()] == ["level.yml"]
