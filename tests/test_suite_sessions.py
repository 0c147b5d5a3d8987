"""The pytest sessions in which the suites run: how each can end, and how they share the work."""

import shlex

import pytest
import typer

from samebits.cli import app
from samebits.core.text import one_line
from samebits.core.verdict import Result
from samebits.jobs.card.pool import SessionPool
from samebits.jobs.receipt.privacy import Scrubber
from samebits.jobs.suites.run import PytestSession, SuiteRun, rerun_command

pytestmark = pytest.mark.usefixtures("forked_workers")
HEADER = "import ctypes, os, time, pytest\npytestmark = pytest.mark.cpu\n"


def run_suite(tmp_path, source, timeout=120):
    (suites := tmp_path / "suites").mkdir()
    (suites / "test_topic.py").write_text(source)
    result = Result("card", "cpu")
    SuiteRun(result, tmp_path, timeout, suites=suites).run(PytestSession(["-m", "cpu"], on_gpu=False))
    return result


@pytest.mark.parametrize(
    ("body", "verdict", "words"),
    [
        ("def test_a(): pytest.skip('no luck')", "incomplete", "no luck"),
        (
            "@pytest.mark.xfail(reason='upstream')\ndef test_a(): assert 0\ndef test_b(): assert 1",
            "pass",
            "1 known to fail",
        ),
        ("@pytest.mark.xfail(reason='mended')\ndef test_a(): assert 1", "fail", "but it passed"),
        ("@pytest.fixture\ndef f():\n yield\n raise OSError('late')\ndef test_a(f): assert 1", "fail", "late"),
        ("def test_a(): ctypes.string_at(8)\ndef test_b(): assert 1", "fail", "SIGSEGV"),
        ("def test_a(): os._exit(0)", "fail", "exited early"),
        ("import absent_module", "fail", "absent_module"),
        ("pytestmark = []\ndef test_a(): assert 1", "fail", "in no scope"),
        ("", "incomplete", "0 checks passed"),
    ],
    ids=["skip", "known", "stale", "teardown", "segfault", "exit", "import", "unmarked", "empty"],
)
def test_how_a_suite_can_end(tmp_path, body, verdict, words):
    result = run_suite(tmp_path, HEADER + body)
    assert (result.verdict, words in str(result)) == (verdict, True), result


@pytest.mark.parametrize(
    ("body", "verdict", "outside"),
    [
        ("def test_a(): pytest.skip('outside the scope: a kernel')\ndef test_b(): assert 1", "pass", {"a kernel"}),
        ("def test_a(): pytest.skip('outside the scope: a kernel')", "incomplete", {"a kernel"}),
        ("def test_a(): pytest.skip('no disk; outside the scope: x')\ndef test_b(): assert 1", "incomplete", set()),
        ("def test_a(): pytest.fail('outside the scope: x', False)\ndef test_b(): assert 1", "fail", set()),
    ],
)
def test_only_a_skip_that_says_so_first_is_outside_the_scope(tmp_path, body, verdict, outside):
    (tmp_path / "test_topic.py").write_text(HEADER + body)
    run = SuiteRun(Result("card", "cpu"), tmp_path, 120, suites=tmp_path)
    run.run(PytestSession(["-m", "cpu"], on_gpu=False))
    assert (run.result.verdict, run.outside_scope) == (verdict, outside)


def test_what_a_failed_check_printed_or_held_is_not_in_its_outcome(tmp_path, capsys):
    source = "def test_a():\n held = 'lo' + 'cal'\n print('pri' + 'nted')\n raise ValueError\n"
    source += "def test_b(capfd):\n with capfd.disabled(): print('last' + ' words')\n os.abort()"
    result, shown = run_suite(tmp_path, HEADER + source), capsys.readouterr().err
    assert [failure.name for failure in result.failures] == ["a", "b"]
    assert not any(word in str(result) for word in ("'local'", "printed", "last words"))
    assert "  | printed" in shown
    assert "last words" in shown


def test_the_rerun_command_of_every_check_selects_it_alone(tmp_path):
    run, session = SuiteRun(Result("card", "cpu"), tmp_path, 300), PytestSession(["--collect-only"], on_gpu=False)
    run.run(session)
    assert not run.result.outcomes
    assert any("[cpu-the CPU]" in node_id for node_id in session.collected)
    assert len(set(session.collected)) == len(session.collected)  # so an equal id selects one check
    card, scrubber = typer.main.get_command(app).commands["card"], Scrubber()
    for node_id in session.collected:
        stored = scrubber.text(rerun_command(node_id, on_gpu=False), "fact")
        assert card.make_context("card", shlex.split(one_line(stored))[2:]).params["only"] == node_id


def test_a_hang_fails_and_names_its_place(tmp_path):
    result = run_suite(tmp_path, HEADER + "def test_stuck(): time.sleep(600)", timeout=5)
    (failure,) = result.failures
    assert failure.name == "stuck"
    assert "hung" in failure.message
    assert "in test_stuck" in failure.message


def run_pool(tmp_path, scopes, source, size):
    (tmp_path / "test_topic.py").write_text(HEADER + source)
    (tmp_path / "conftest.py").write_text(
        "def pytest_configure(config):\n for name in 'spread', 'slow': config.addinivalue_line('markers', name)"
    )
    run = SuiteRun(Result("card", "cpu"), tmp_path, 120, suites=tmp_path)
    pool = SessionPool(
        scopes, lambda scope: PytestSession(["-m", scope, f"--samebits-claims={tmp_path}/{scope}"], False), False
    )
    pool.size = size
    run.run(*pool.first_sessions(), successor=pool.successor)
    return run


def test_a_new_session_takes_over_after_a_crash_and_long_batches_come_first(tmp_path):
    source = """
pytestmark = []
@pytest.mark.cpu
@pytest.mark.spread("a")
def test_short(): assert 1
@pytest.mark.cpu
@pytest.mark.spread("b")
@pytest.mark.slow(9)
def test_crashes(): os.abort()
@pytest.mark.gpu
def test_of_another_scope(): assert 1
"""
    result = run_pool(tmp_path, ["cpu", "gpu"], source, size=1).result
    expected = [("crashes", "fail"), ("short", "pass"), ("of_another_scope", "pass")]
    assert ([(outcome.name, outcome.status) for outcome in result.outcomes], result.gaps) == (expected, [])


def test_a_check_that_ran_out_of_memory_is_repeated_alone(tmp_path):
    source = f"""
def test_fits_alone():
    if not os.path.exists({str(tmp_path / "alone")!r}): raise MemoryError
def test_never_fits(): raise MemoryError
def test_fails(): assert os.path.exists({str(tmp_path / "alone")!r})
"""
    run = run_pool(tmp_path, ["cpu"], source, size=1)
    (tmp_path / "alone").touch()
    run.repeat_alone_what_ran_short()
    expected = [("fails", "fail"), ("fits_alone", "pass"), ("never_fits", "not-run")]
    assert [(outcome.name, outcome.status) for outcome in run.result.outcomes] == expected
