"""The project's jobs. Each builds its own environment; with --no-venv it uses the current one and installs nothing."""

import os
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

TORCH = "torch==2.13.0"


def install(session: nox.Session, extra: str = "") -> None:
    if session.venv_backend != "none":
        session.install(TORCH, "--editable", f".[{extra}]" if extra else ".")


def run_card(session: nox.Session, *arguments: str) -> None:
    install(session)
    session.run("python", "-m", "samebits", "card", *arguments, *session.posargs, env=with_library())


def with_library() -> dict[str, str]:
    """Puts lib/ on the path without displacing what the caller put there."""
    folders = [str(Path(__file__).parent / "lib"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(folders)}


@nox.session
def card(session: nox.Session) -> None:
    """The main job, on the GPU if there is one and else on the CPU."""
    run_card(session, "--out", "reports/card")


@nox.session
def gpu(session: nox.Session) -> None:
    """The main job on the solo card. Without a GPU it is incomplete."""
    run_card(session, "--device", "cuda", "--out", "reports/gpu")


@nox.session
def tests(session: nox.Session) -> None:
    """The harness's own tests and the CPU suites."""
    install(session, "test")
    session.run("python", "-m", "pytest", "-m", "cpu", *session.posargs)


@nox.session
def seeds(session: nox.Session) -> None:
    """Every planted fault and every sound subject, under 20 seeds."""
    install(session)
    session.run("python", "benchmarks/seeds.py", *session.posargs, env=with_library())


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, mypy on lib/, and the import layers."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", env=with_library())
