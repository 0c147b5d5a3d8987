"""A child process leaves nothing behind, and what it prints stays out of the receipt."""

import getpass
import os
import py_compile
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

import psutil
import pytest

from commands import assert_files_say, environment
from samebits.core import bytecode
from samebits.core.workers import Worker

# It starts a child, a daemon in a session of its own and with no environment, and makes a folder that is read-only.
UNTIDY = """
import os, subprocess, tempfile, time
pids = [os.getpid(), subprocess.Popen(["sleep", "300"]).pid]
pids += [int(subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, env={}, start_new_session=True))]
os.mkdir(os.path.join(folder := tempfile.mkdtemp(), "inner"))
os.chmod(folder, 0o500)
with open("pids.new", "w") as file: print(*pids, file=file)
os.rename("pids.new", "pids")
"""
# samebits' own entry point, with a command that loads no torch.
COMMAND = f"""
from pathlib import Path
from samebits import cli
from samebits.core.scratch import scratch_folder
from samebits.core.verdict import Outcome
from samebits.core.workers import Worker

@cli.app.command()
def untidy():
    program = {UNTIDY!r} + "while not os.path.exists('end'): time.sleep(0.02)"
    with cli.terminal.judging("untidy", "", Path("out"), "") as run, scratch_folder():
        with Worker(lambda _: ["-c", program], 300) as worker:
            worker.wait()
        run.result.outcomes.append(Outcome("a", "b", "pass"))

cli.main()
"""


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors(folder):
    alive = []
    for pid in map(int, (folder / "pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            alive += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return alive


def start(folder, on_hangup, output=None):
    (folder / "tmp").mkdir()
    process = subprocess.Popen(
        [sys.executable, "-c", COMMAND, "untidy"],
        cwd=folder, env=environment(TMPDIR=str(folder / "tmp")), process_group=0, stdout=output, stderr=output,
        preexec_fn=partial(signal.signal, signal.SIGHUP, on_hangup),
    )  # fmt: skip
    eventually(lambda: (folder / "pids").exists() or process.poll() is not None)
    assert len(survivors(folder)) == 3
    return process


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_stopped_command_leaves_no_descendant_and_no_temporary_folder(tmp_path, how, send):
    process = start(tmp_path, signal.SIG_DFL)
    send(process.pid, how)
    assert process.wait(60) == (3 if how == signal.SIGHUP else -how)
    eventually(lambda: not survivors(tmp_path) and not any(tmp_path.glob("tmp/samebits-*")))
    assert os.listdir(tmp_path / "tmp") == [f"torchinductor_{getpass.getuser()}"]
    assert_files_say(tmp_path / "out", "incomplete")


def test_no_folder_is_left_by_a_command_that_is_killed_with_all_its_descendants(tmp_path):
    process = start(tmp_path, signal.SIG_DFL)
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait(60)
    eventually(lambda: not any(tmp_path.glob("tmp/samebits-*")))


def test_a_terminal_that_closes_interrupts_the_run_and_fails_nothing(tmp_path):
    window, terminal = os.openpty()
    process = start(tmp_path, signal.SIG_DFL, terminal)
    os.close(terminal)
    os.close(window)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 3
    assert "the run was interrupted" in (tmp_path / "out/receipt.json").read_text()


def test_under_nohup_a_hangup_changes_nothing_and_the_end_is_as_clean(tmp_path):
    process = start(tmp_path, signal.SIG_IGN)
    os.killpg(process.pid, signal.SIGHUP)
    (tmp_path / "end").touch()
    assert process.wait(60) == 0
    assert (survivors(tmp_path), list(tmp_path.glob("tmp/samebits-*"))) == ([], [])


def test_a_compilers_cache_outlasts_the_child(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache = f"torchinductor_{getpass.getuser()}"
    program = (
        f"import os, tempfile; os.mkdir(tempfile.gettempdir() + '/{cache}/headers');"
        "os.mkdir(os.environ['TORCHINDUCTOR_CACHE_DIR'] + '/kernels')"
    )
    with Worker(lambda _: ["-c", program], 60) as worker:
        assert worker.wait() == 0
    assert set(tmp_path.rglob("*")) == {Path(tmp_path, cache, name) for name in ("", "headers", "kernels")}


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("os.abort()", "crashed with SIGABRT"),
        ("os.kill(os.getpid(), 9)", "crashed with SIGKILL"),
        ("os.kill(os.getpid(), 15)", "crashed with SIGTERM"),
        ("sys.exit(7)", "status 7"),
        ("import triton; sys.exit(7)", "status 7"),
    ],
)
def test_what_a_dead_child_printed_goes_to_the_terminal_alone(capsys, ending, cause):
    program = (
        "import os, sys; from samebits.core.workers import Reporter; Reporter(sys.argv[1]);"
        rf"print('Fatal Python error\nCurrent thread\n  File private\n\x1b[2Jpass: private'); {ending}"
    )
    with Worker(lambda events: ["-c", program, events], 60) as worker:
        worker.wait()
        found = worker.cause_of_death()
    assert cause in found
    assert "private" not in found
    assert "  | \\x1b[2Jpass: private\n" in (shown := capsys.readouterr().err)
    assert "nanobind" not in shown


@pytest.fixture(scope="module")
def server():
    program = "from samebits.core.forks import *; serve_forks(take_requests())"
    with Worker(lambda _: ["-c", program], 60, serves_forks=True) as worker:
        yield worker


def fork(server, folder, program, timeout=60):
    (folder / "program.py").write_text(f"import os; os.chdir({str(folder)!r})\n{program}")
    return Worker(lambda events: [str(folder / "program.py"), events], timeout, {}, server=server)


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("1 / 0", 1), ("os._exit(7)", 7), ("os.abort()", -6)])
def test_a_fork_gives_its_exit_code_and_leaves_no_descendant(server, tmp_path, ending, code):
    with fork(server, tmp_path, UNTIDY + ending) as worker:
        assert (worker.wait(), survivors(tmp_path)) == (code, [])


def test_a_closed_fork_leaves_no_descendant_and_the_server_goes_on(server, tmp_path):
    with fork(server, tmp_path, UNTIDY + "time.sleep(300)"):
        eventually((tmp_path / "pids").exists)
    assert survivors(tmp_path) == []
    with fork(server, tmp_path, "print('served')") as worker:
        assert (worker.wait(), worker.output()) == (0, "served\n")


def test_a_fork_whose_server_dies_counts_as_killed_not_as_crashed(tmp_path):
    program = "from samebits.core.forks import *; serve_forks(take_requests())"
    server = Worker(lambda _: ["-c", program], 60, serves_forks=True)
    with server, fork(server, tmp_path, UNTIDY + "time.sleep(300)") as worker:
        eventually((tmp_path / "pids").exists)
        server.close()
        assert (worker.wait(), survivors(tmp_path)) == (-signal.SIGKILL, [])


def test_a_timeout_runs_more_slowly_for_a_child_that_shares_the_machine(server, tmp_path):
    with fork(server, tmp_path, "import time; time.sleep(300)", timeout=0.2) as worker:
        time.sleep(0.3)
        worker.poll(sharers=10_000)
        assert not worker.ended
        worker.wait()
        assert worker.cause_of_death().startswith("hung")


@pytest.mark.parametrize(
    ("action", "is_shareable"),
    [
        ("import numpy; numpy.ones((512, 512)) @ numpy.ones((512, 512)); open(os.devnull).close()", True),
        ("threading.Thread(target=time.sleep, args=(9,), daemon=True).start()", False),
        ("held = open(os.devnull)", False),
        ("held = mmap.mmap(-1, 8)", False),
        ("held = subprocess.Popen(['sleep', '9'])", False),
        ("tempfile.mkdtemp()", False),
    ],
)
def test_what_keeps_a_process_from_serving_forks(server, tmp_path, action, is_shareable):
    program = "import mmap, subprocess, tempfile, threading, time\nfrom samebits.core.forks import unshareable_state\n"
    program += f"os.environ['OMP_NUM_THREADS'] = '2'\nbefore = unshareable_state()\n{action}\n"
    with fork(server, tmp_path, program + "print(unshareable_state() == before)") as worker:
        assert (worker.wait(), worker.output()) == (0, f"{is_shareable}\n")


@pytest.mark.parametrize("has_bytecode", [False, True])
def test_children_share_bytecode_that_the_libraries_lack_and_none_is_left(tmp_path, monkeypatch, has_bytecode):
    (package := tmp_path / "torch").mkdir()
    (package / "__init__.py").touch()
    if has_bytecode:
        py_compile.compile(package / "__init__.py")
    spec, files = PathFinder.find_spec("torch", [str(tmp_path)]), set(tmp_path.rglob("*"))
    monkeypatch.setattr(bytecode, "find_spec", lambda name: spec)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    variables = dict(os.environ)
    program = f"import importlib.util as u, os; assert os.path.exists(path := u.cache_from_source({spec.origin!r}))"
    with bytecode.shared_bytecode():
        bytecode.compile_ahead(["torch"], 2)
        with Worker(lambda _: ["-c", program + "; print(path)"], 60) as worker:
            assert worker.wait() == 0
            compiled = Path(worker.output().strip())
    assert (compiled.exists(), set(tmp_path.rglob("*")), dict(os.environ)) == (has_bytecode, files, variables)
