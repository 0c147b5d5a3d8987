"""The project's jobs. Each builds its own environment; with --no-venv it uses the current one and installs nothing."""

import os
import runpy
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

TORCH, VLLM = "torch==2.13.0", "vllm==0.36.0"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # on few cores, processes are faster than threads
# What vLLM's wheel asks for and a CPU has no use for.
FOR_CUDA_ONLY = (
    "torch", "PyNv", "flashinfer", "apache-tvm", "tilelang", "nvidia-", "nvtx", "fastsafe", "instanttensor", "quack",
    "tokenspeed", "humming",
)  # fmt: skip


def pip_install(session: nox.Session, *arguments: str, log: bool = True) -> None:
    """Leaves the bytecode to be written on import. Compiling every module would be most of the install's time."""
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install("--no-compile", *arguments, log=log)


def install(session: nox.Session, extra: str = "") -> None:
    if session.venv_backend != "none":
        pip_install(session, TORCH, "--editable", f".[{extra}]" if extra else ".")


def run_samebits(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "samebits", *arguments, *session.posargs, env=with_library())


def with_library() -> dict[str, str]:
    """Puts lib/ on the path without displacing what the caller put there."""
    folders = [str(Path(__file__).parent / "lib"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(folders)}


@nox.session
def card(session: nox.Session) -> None:
    """The main job, on the GPU if there is one and else on the CPU."""
    install(session)
    run_samebits(session, "card", "--out", "reports/card")


@nox.session
def gpu(session: nox.Session) -> None:
    """The main job with vLLM, and with the GPU to itself. Without a GPU it is incomplete."""
    if session.venv_backend != "none" and "--no-vllm" not in session.posargs and shutil.which("nvidia-smi"):
        pip_install(session, VLLM, "--editable", ".")  # with the torch that vLLM was built for
    else:
        install(session)
    run_samebits(session, "card", "--device", "cuda", "--out", "reports/gpu")


@nox.session
def nightly(session: nox.Session) -> None:
    """The regression gate, against the published baseline of this GPU model."""
    install(session)
    run_samebits(session, "bench", "--baselines", "reports/published/baselines", "--out", "reports/nightly")


@nox.session
def tests(session: nox.Session) -> None:
    """The harness's own tests and the examples."""
    install(session, "test")
    in_parallel = ["--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile", "--no-loadscope-reorder"]
    chosen = session.posargs or [*in_parallel, "tests", "examples"]
    session.run("python", "-m", "pytest", "-m", "cpu", *chosen, env=ONE_THREAD)


@nox.session
def wheel(session: nox.Session) -> None:
    """The CPU suites, as a user gets them: from a built wheel, outside the checkout."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
        (built,) = Path(folder).glob("*.whl")
        session.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "samebits", silent=True)
        pip_install(session, TORCH, str(built))
        with session.chdir(folder):
            out = Path(__file__).parent / "reports/wheel"
            session.run("samebits", "card", "--device", "cpu", "--out", str(out), env={"PYTHONPATH": None})


@nox.session
def vllm(session: nox.Session) -> None:
    """Real vLLM on the CPU, from its official wheel: the shipped suites, then the harness's tests."""
    if session.venv_backend != "none":
        pip_install(session, "--no-deps", VLLM)
        listing = "from importlib.metadata import requires; print(*requires('vllm'), sep='\\n')"
        wanted = str(session.run("python", "-c", listing, silent=True, log=False)).splitlines()
        needed = [line for line in wanted if "extra ==" not in line and not line.startswith(FOR_CUDA_ONLY)]
        pip_install(session, TORCH, "triton==3.6.0", "numpy<2.4", "ml_dtypes", *needed, "--editable", ".", log=False)
    on_the_cpu = runpy.run_path("lib/samebits/core/machine/vllm_setup.py")["environment_for"]("cpu") | ONE_THREAD
    session.env.update(on_the_cpu)
    run_samebits(session, "card", "--device", "cpu", "-m", "vllm", "--out", "reports/vllm")
    session.run("python", "-m", "pytest", "-m", "vllm", "--disable-warnings", "tests")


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
