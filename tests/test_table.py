import json
import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import oracles
from samebits import Fp8Table, InputError, assert_same_bits
from samebits.core.bits.seeded import Seeded
from samebits.inference.table.samples import PREFIX, SampleTable
from samebits.jobs.suites.frozen import read_frozen

ROWS = Seeded("table").words((32, 5), torch.float8_e4m3fn)


def tensors(rows=ROWS):
    shards = {f"t.shard_{number}.weight": shard.clone() for number, shard in enumerate(rows.split(3))}
    return shards | {"t.weight_scale": torch.tensor(0.0123)}


def write(folder, content, files=2):
    for number in range(files):
        save_file(dict(list(content.items())[number::files]), folder / f"{number}.safetensors")
    return Fp8Table(folder, "t")


@pytest.mark.parametrize("rows", [ROWS, ROWS.bfloat16()], ids=["e4m3", "bf16"])
def test_rows_of_files_that_safetensors_wrote(tmp_path, rows):
    table = write(tmp_path, tensors(rows))
    assert (table.rows, table.width, table.dtype) == (32, 5, rows.dtype)
    for ids in (torch.tensor(31), torch.arange(0), torch.arange(32).int(), Seeded("ids").integers(0, 31, (40, 30)).t()):
        assert_same_bits(table(ids), rows[ids])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"t.shard_4.weight": None}, "shard_4.weight is missing"),
        ({"t.shard_0.weight": None}, "shard_0.weight is missing"),
        ({"t.weight_scale": None}, "weight_scale is missing"),
        ({"t.weight_scale": torch.ones(2)}, "one float32"),
        ({"t.weight_scale": torch.ones(1).half()}, "one float32"),
        ({"t.weight_scale": torch.tensor(torch.nan)}, "is nan"),
        ({"t.shard_04.weight": ROWS[:3].clone()}, "duplicate"),
        ({"t.shard_4.weight": ROWS[:2].clone()}, "must be alike"),
        ({"t.shard_4.weight": ROWS[:0].clone()}, "must be alike"),
        ({"t.shard_10.weight": ROWS[:4].clone()}, "must be alike"),
        ({"t.shard_10.weight": ROWS[:2, :4].clone()}, "must be alike"),
        ({"t.shard_4.weight": ROWS[:3].to(torch.float8_e5m2)}, "must be alike"),
        ({"t.shard_0.weight": ROWS[0].clone()}, "E4M3 or bfloat16"),
    ],
)
def test_a_table_that_is_not_whole_is_refused(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        write(tmp_path, {name: tensor for name, tensor in (tensors() | change).items() if tensor is not None})


def test_a_missing_last_shard_shows_in_the_index_or_the_row_count(tmp_path):
    write(tmp_path, tensors(ROWS[:30]))
    with pytest.raises(InputError, match="has 30 rows"):
        Fp8Table(tmp_path, "t", rows=32)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors(), "x")}))
    with pytest.raises(InputError, match=r"shard_10\.weight is missing"):
        Fp8Table(tmp_path, "t")


def test_a_wrong_prefix_is_answered_with_the_right_one(tmp_path):
    write(tmp_path, tensors())
    with pytest.raises(InputError, match="tables named t"):
        Fp8Table(tmp_path, "u")


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("wrong", [-1, 32, 33, 1 << 32, 1 << 62, -(1 << 63)])
def test_an_id_out_of_range_never_wraps(tmp_path, wrong, count):
    with pytest.raises(IndexError, match=f"id {wrong} is out of range"):
        write(tmp_path, tensors())(torch.tensor([0] * count + [wrong]))


def rewrite_in_place(path):
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x01")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def replace(path):
    path.with_suffix(".new").write_bytes(path.read_bytes())
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("files", [3, 40])
@pytest.mark.parametrize("change", [rewrite_in_place, replace, Path.unlink, lambda path: os.truncate(path, 0)])
def test_a_file_changed_between_calls_raises(tmp_path, change, files):
    SampleTable(rows=80, width=8, shards=40, files=files).write(tmp_path)
    table, path = Fp8Table(tmp_path, PREFIX), sorted(tmp_path.iterdir())[1]
    shard = int(re.search(rb"shard_(\d+)", path.read_bytes())[1])
    table(torch.tensor([2 * shard]))
    change(path)
    with pytest.raises(InputError, match="changed after"):
        table(torch.tensor([2 * shard]))


def test_a_cold_lookup_reads_little_more_than_its_pages(tmp_path):
    def bytes_read():
        return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)[1])

    write(
        tmp_path,
        {"t.shard_0.weight": Seeded("cold").words((1 << 20, 160), ROWS.dtype), "t.weight_scale": torch.ones(1)},
        1,
    )(torch.arange(2000))
    with (tmp_path / "0.safetensors").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = 8 + int.from_bytes(file.read(8), "little") + 4
    table, ids = Fp8Table(tmp_path, "t"), Seeded("ids").integers(0, (1 << 20) - 1, (1024,))
    pages = {(start + 160 * row + at) // 4096 for row in ids.tolist() for at in (0, 159)}
    before = bytes_read()
    table(ids)
    read = bytes_read() - before
    if not read:
        pytest.skip("the temporary folder is not on a disk")
    print(f"read {read // 4096} pages for {len(pages)}")
    assert read <= 2 * 4096 * len(pages)


def test_the_frozen_fp8_digests_are_those_of_ml_dtypes():
    frozen, codes = read_frozen(), np.arange(256, dtype=np.uint8)
    values = codes[codes & 0x7F != 0x7F].view(ml_dtypes.float8_e4m3fn)
    for dtype, as_numpy in oracles.NUMPY_DTYPE.items():
        expected = values.astype(as_numpy) * np.float32(0.0123).astype(as_numpy)
        assert frozen[f"E4M3 times 0.0123 in {dtype}"] == oracles.digest(oracles.to_torch(expected, dtype))
    for source, as_numpy in (("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)):
        values = np.arange(-(1 << 15), 1 << 15, dtype=np.int16).view(as_numpy).astype(np.float32)
        for target, fp8, limit in (("e4m3", ml_dtypes.float8_e4m3fn, 464), ("e5m2", ml_dtypes.float8_e5m2, 61440)):
            expected = torch.from_numpy(values[np.abs(values) < limit].astype(fp8).view(np.uint8))
            assert frozen[f"cast {source} to {target} within range"] == oracles.digest(expected)
