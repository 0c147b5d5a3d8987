"""A real Ray with several nodes on this machine. Each runs a checkout that holds one quick suite."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from commands import ROOT, environment, samebits

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
SUITE = """
import os, pathlib, time, pytest, torch, samebits
from samebits.core.bits.digest import tensor_digest

@pytest.mark.cpu
def test_decodes(record_property):
    if marker := os.environ.get("HANGS"):
        pathlib.Path(marker).touch()
        time.sleep(300)
    dense = samebits.pack(torch.arange(64.0)[None]).dequantize()
    if os.environ.get("FLIPS"):
        dense.view(torch.int32)[0, 9] ^= 1
    record_property("digest", tensor_digest(dense))
"""


@pytest.fixture
def library(tmp_path):
    shutil.copytree(ROOT / "lib", tmp_path / "lib")
    for folder in ("suites", "fixtures"):
        (tmp_path / folder).mkdir()
    (tmp_path / "suites/test_topic.py").write_text(SUITE)
    return {"PYTHONPATH": str(tmp_path / "lib"), **LOOPBACK}


@contextmanager
def cluster_of(library, *nodes):
    script = [sys.executable, ROOT / "tests/local_cluster.py", json.dumps(nodes)]
    with subprocess.Popen(
        script, env=environment(**library), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as ray:
        started = json.loads(next(line for line in ray.stdout if line.startswith("{")))
        family = psutil.Process(ray.pid).children(recursive=True)
        listening = {s.laddr.ip for process in family for s in process.net_connections() if s.status == "LISTEN"}
        assert listening
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert not any("dashboard/dashboard.py" in " ".join(process.cmdline()) for process in family)
        yield ray, started["address"], [f"node-{node[:8]}" for node in started["nodes"]]


def test_the_node_that_flips_a_bit_is_named_and_a_killed_one_is_survived(tmp_path, library):
    marker = tmp_path / "hanging"
    nodes = [{}, {"FLIPS": "1"}, {}, {"HANGS": str(marker)}]
    with cluster_of(library, *nodes) as (ray, address, names), ThreadPoolExecutor() as pool:
        running = pool.submit(samebits, tmp_path, "fleet", "--address", address, "--no-vllm", **library)
        while not marker.exists() and not running.done():
            time.sleep(0.1)
        print(3, file=ray.stdin)
        run = running.result()
    run.assert_verdict("fail")
    assert f"odd one out: {names[1]}\n" in run.output
    (gap,) = run.receipt["gaps"]
    assert gap.startswith(f"{names[3]}: its worker died")
    assert {check["group"] for check in run.receipt["checks"]} == {"comparison", *(f"{n}.topic" for n in names[:3])}
    assert json.loads((run.folder / names[0] / "receipt.json").read_text())["verdict"] == "pass"
    assert "127.0.0.1" not in (run.folder / "report.html").read_text()


def test_a_busy_card_is_named(tmp_path, library):
    with cluster_of(library, {"CARDS": "1"}) as (_, address, (name,)):
        run = samebits(tmp_path, "fleet", "--address", address, "--wait", 2, **library)
    run.assert_verdict("incomplete")
    assert f"{name}-gpu0: it is busy" in run.output


def test_a_node_whose_card_ray_does_not_see_is_named(tmp_path, library):
    """The node looks at a bus that the test lays out."""
    (slot := tmp_path / "root/sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x030200\n")
    with (tmp_path / "lib/samebits/core/machine/bus.py").open("a") as module:
        module.write("import os\nhas_nvidia_device.__defaults__ = (Path(os.environ.get('BUS_ROOT', '/absent')),)\n")
    with cluster_of(library, {}, {"BUS_ROOT": str(tmp_path / "root")}) as (_, address, names):
        run = samebits(tmp_path, "fleet", "--address", address, "--no-vllm", **library)
    run.assert_verdict("incomplete")
    (gap,) = run.receipt["gaps"]
    assert gap.startswith(f"{names[1]}: it has an NVIDIA device, but Ray offers no GPU")


def test_with_no_address_it_starts_a_ray_of_its_own(tmp_path, library):
    run = samebits(tmp_path, "fleet", "--device", "cpu", "--no-vllm", PYTHONPATH=library["PYTHONPATH"])
    run.assert_verdict("pass")
    assert run.receipt["scope"] == "1 node of a Ray cluster: cpu"
