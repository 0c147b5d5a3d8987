import fcntl
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from commands import samebits
from samebits import InputError
from samebits.core.machine.bus import has_nvidia_device
from samebits.jobs.guard.lock import NotSolo, hold_lock
from samebits.jobs.guard.occupancy import Occupancy
from samebits.jobs.guard.settings import GuardSettings, read_settings
from samebits.jobs.guard.solo import Guard


def enter(path, inherited=None):
    with hold_lock(path, inherited):
        return True


def test_the_lock_is_exclusive_names_its_holder_and_is_released(tmp_path):
    with hold_lock(tmp_path / "lock"), pytest.raises(NotSolo, match=f"busy.* process {os.getpid()} "):
        enter(tmp_path / "lock")
    assert enter(tmp_path / "lock")


def test_an_inherited_descriptor_must_be_shown_to_hold_the_lock(tmp_path):
    path = tmp_path / "lock"
    with path.open("w") as ours, path.open() as theirs, (tmp_path / "other").open("w") as other:
        with pytest.raises(NotSolo, match="nobody"):
            enter(path, ours.fileno())
        fcntl.flock(ours, fcntl.LOCK_SH)
        with pytest.raises(NotSolo, match="nobody"):
            enter(path, ours.fileno())
        fcntl.flock(ours, fcntl.LOCK_EX)
        with pytest.raises(NotSolo, match="does not hold"):
            enter(path, theirs.fileno())
        for wrong in (other.fileno(), 999):
            with pytest.raises(InputError, match="not open on"):
                enter(path, wrong)
        assert enter(path, ours.fileno())
        with pytest.raises(NotSolo, match="busy"):  # and its owner still has it
            enter(path)


def test_strangers_are_named_and_descendants_are_not_strangers():
    occupancy = Occupancy(pids_match=True)
    occupancy.require_no_strangers({11}, family={10, 11})
    with pytest.raises(NotSolo, match=f"held by process {os.getpid()} "):
        occupancy.require_no_strangers({11, os.getpid()}, family={10, 11})
    assert occupancy.limit is None


def test_in_a_container_occupancy_is_checked_first_and_the_limit_recorded():
    occupancy = Occupancy(pids_match=False)
    with pytest.raises(NotSolo, match="process 4000000"):
        occupancy.require_idle({4_000_000}, 0, family={1})
    with pytest.raises(NotSolo, match="512 MiB"):
        occupancy.require_idle(set(), 512 << 20, family={1})
    occupancy.require_no_strangers({4_000_000}, family={1})  # may be the run itself, under the host's number
    assert "only before CUDA started" in occupancy.limit
    with pytest.raises(NotSolo, match="process 7 "):  # a driver that translates numbers shows it by listing ours
        occupancy.require_no_strangers({1, 7}, family={1})


def test_a_pin_broken_by_a_child_in_the_middle_of_the_run():
    guard = Guard(GuardSettings(nice=os.nice(0), cpu_affinity=sorted(os.sched_getaffinity(0))))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        guard.inspect()
        os.setpriority(os.PRIO_PROCESS, child.pid, 19)
        with pytest.raises(NotSolo, match="nice level is 19"):
            guard.inspect()


@pytest.mark.parametrize(
    ("pin", "cause"), [("peak_resident_mib = 50", "resident"), ("cpu_affinity = [4095]", "taskset")]
)
def test_a_broken_pin_makes_the_run_incomplete(tmp_path, pin, cause):
    (tmp_path / "samebits.toml").write_text(f"\ufeff[guard]\r\n{pin}\r\n")
    run = samebits(tmp_path, "card", "--device", "cpu")
    run.assert_verdict("incomplete")
    assert cause in run.output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nice = 1", r"under \[guard\]"),
        ("[guard]\nnize = 1", "nize: there is no such setting"),
        ('[guard]\nnice = "1"', "nice: .* integer"),
        ("[guard", "TOML"),
        ("a = " + "[" * 5000, "TOML"),
        ("#" * 70_000, "larger than"),
    ],
    ids=lambda text: text[:12],
)
def test_bad_settings_are_refused(tmp_path, text, cause):
    (tmp_path / "pins.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_settings(tmp_path / "pins.toml")


def test_a_card_with_no_driver_is_seen_on_the_bus(tmp_path):
    (slot := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x060400\n")  # a bridge
    assert not has_nvidia_device(tmp_path)
    (slot / "class").write_text("0x030200\n")
    assert has_nvidia_device(tmp_path)


UUID, INSTANCE = "28acf4fe-84e8-e622-4627-d91283fd1316", "a65afc88-50b5-5ccf-b0a8-f93b3247ae9e"
STRANGER = [SimpleNamespace(pid=4_000_000)]


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """guarded(call=reply, ...) holds the guard against a driver that replies so. An integer is NVML's error code."""

    def hold(known=f"GPU-{UUID}", release="6.8.0-generic", pin=None, shared=False, **replies):
        def reply_to(call, reply):
            def answer(*arguments, **_):
                value = reply(*arguments) if callable(reply) else reply
                if type(value) is int:
                    raise pynvml.NVMLError(value)
                return value

            monkeypatch.setattr(pynvml, call, answer)

        usual = {
            "GetHandleByUUID": lambda uuid: uuid if uuid in known else pynvml.NVML_ERROR_NOT_FOUND,
            "GetMigMode": pynvml.NVML_ERROR_NOT_SUPPORTED,
            "GetComputeRunningProcesses": [],
            "GetGraphicsRunningProcesses": [],
            "GetMemoryInfo": SimpleNamespace(used=1 << 20),
        }
        reply_to("nvmlInit", None)
        for call, reply in (usual | replies).items():
            reply_to(f"nvmlDevice{call}", reply)
        monkeypatch.setattr(platform, "release", lambda: release)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid=UUID))
        guard = Guard(GuardSettings(uuid=pin, lock_folder=str(tmp_path)), shared=shared)
        with guard.holding(on_gpu=True):
            (lock,) = tmp_path.glob("*.lock")
            with pytest.raises(NotSolo, match="busy"):
                enter(lock)
        return guard.describe() | {"file": lock.name}

    return hold


@pytest.mark.parametrize(
    ("machine", "limit"),
    [
        ({"GetMemoryInfo": pynvml.NVML_ERROR_NOT_SUPPORTED}, "the memory in use"),
        ({"GetMemoryInfo": SimpleNamespace(used=1 << 30), "release": "6.6.87.2-microsoft-standard-WSL2"}, "WSL2"),
        ({"GetComputeRunningProcesses": pynvml.NVML_ERROR_NOT_SUPPORTED}, "only the lock"),
        ({"GetComputeRunningProcesses": pynvml.NVML_ERROR_NO_PERMISSION}, "only the lock"),
        ({"GetMigMode": [1, 1], "GetComputeRunningProcesses": STRANGER}, "MIG instance"),
        ({"known": ()}, "only the lock"),
    ],
    ids=["GB10", "WSL2", "no list", "no permission", "an unnamed MIG instance", "unknown to NVML"],
)
def test_where_the_driver_cannot_tell_the_lock_is_held_and_the_limit_recorded(guarded, machine, limit):
    facts = guarded(**machine)
    assert facts["lock"] == "taken"
    assert limit in facts["limit"]


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"GetMemoryInfo": pynvml.NVML_ERROR_NOT_SUPPORTED, "GetComputeRunningProcesses": STRANGER}, "process 4000000"),
        ({"known": f"MIG-{UUID}", "GetComputeRunningProcesses": STRANGER}, "process 4000000"),
        ({"GetMemoryInfo": SimpleNamespace(used=1 << 30)}, "1,024 MiB"),
        ({"GetComputeRunningProcesses": pynvml.NVML_ERROR_GPU_IS_LOST}, "cannot say"),
    ],
    ids=["GB10", "MIG", "hidden", "lost"],
)
def test_what_the_driver_does_tell_still_stops_the_run(guarded, machine, cause):
    with pytest.raises(NotSolo, match=cause):
        guarded(**machine)


def test_a_mig_instance_is_locked_and_pinned_by_its_own_uuid(guarded):
    assert guarded(known=f"MIG-{UUID}", pin=f"MIG-{UUID}")["file"] == f"samebits-MIG-{UUID}.lock"


def test_the_other_instances_of_a_gpu_are_no_strangers(guarded, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"MIG-{INSTANCE}")
    facts = guarded(
        known=[f"GPU-{UUID}", f"MIG-{INSTANCE}"],
        GetMigMode=[1, 1],
        GetComputeRunningProcesses=lambda handle: STRANGER if handle.startswith("GPU-") else [],
    )
    assert facts["file"] == f"samebits-MIG-{INSTANCE}.lock"


def test_shared_runs_allow_strangers_and_each_other_but_keep_off_a_solo_run(guarded, tmp_path):
    path = tmp_path / f"samebits-GPU-{UUID}.lock"
    with hold_lock(path, shared=True):
        facts = guarded(shared=True, GetComputeRunningProcesses=STRANGER)
    assert (facts["lock"], facts["limit"]) == ("shared", "the GPU was shared, so occupancy was not checked")
    with hold_lock(path), pytest.raises(NotSolo, match="busy"):
        guarded(shared=True)


@pytest.mark.gpu
def test_a_real_stranger_makes_the_card_busy(tmp_path):
    program = "import torch; torch.ones(1, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        stranger.stdout.readline()
        run = samebits(tmp_path, "card")
        (tmp_path / "shared").mkdir()
        shared = samebits(tmp_path / "shared", "card", "--shared", "--no-vllm", "-m", "gpu", "-k", "frozen_packing")
        stranger.communicate(b"\n")
    run.assert_verdict("incomplete")
    assert "the GPU is busy" in run.output
    assert {check["status"] for check in shared.receipt["checks"]} == {"pass"}
    assert shared.receipt["guard"]["lock"] == "shared"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("pin", "variables", "cause"),
    [('uuid = "GPU-0"', {}, "pin asks"), ("", {"CUDA_VISIBLE_DEVICES": ""}, "NVIDIA device")],
)
def test_the_wrong_card_or_an_unusable_one_is_incomplete(tmp_path, pin, variables, cause):
    (tmp_path / "samebits.toml").write_text(f"[guard]\n{pin}\n")
    run = samebits(tmp_path, "card", "-k", "empty_list", **variables)
    run.assert_verdict("incomplete")
    assert cause in run.output
