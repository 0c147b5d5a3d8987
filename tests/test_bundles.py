"""Bundles hold the right bytes, and no damaged or mismatched one loads."""

import hashlib
import json
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracles
import samebits as library
from commands import COMMAND, ROOT, Run, environment, samebits
from quantizers import SMOL, write_model
from samebits import DamagedData, InputError, Result, Verdict, assert_same_bits, load_bundle, write_bundle
from samebits.bits.seeded import Seeded
from samebits.bundles import packing
from samebits.bundles.manifest import Manifest
from samebits.checkpoints.verification import verify
from samebits.files.documents import as_record
from samebits.files.model_files import open_model
from samebits.models.looped import SMALL, seeded_model
from samebits.models.pretrained import load_pretrained
from samebits.models.saving import save_model, save_seeded_component
from samebits.packed.groups import linear_groups

REFUSED = (InputError, DamagedData)
TINY = replace(SMALL, loops=2, hidden_size=16, intermediate_size=43, heads=2, vocab_size=8)
DOWN = "model.layers.1.mlp.down"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A calibrated bundle of several files."""
    folder, model = tmp_path_factory.mktemp("tiny"), seeded_model(TINY, "cpu")
    source = save_model(model, folder / "model")
    component = save_seeded_component(model, source, folder / "calibration.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_FILE_BYTES", 1000)
        write_bundle(source, folder / "bundle", component=component, group_size=8)
    weights = load_bundle(folder / "bundle", source).weights
    return SimpleNamespace(model=model, source=source, component=component, bundle=folder / "bundle", weights=weights)


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny.bundle, tmp_path / "copy")


def command(cwd, *arguments):
    done = subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, env=environment(), capture_output=True, text=True)
    return Run(done.returncode, done.stdout + done.stderr, cwd)


def verified(bundle, against=None, **options):
    verify(result := Result("verify", ""), str(bundle), against and str(against), **options)
    return result


def test_each_weight_is_its_source_over_its_scaling(tiny):
    scalings = safetensors.torch.load_file(tiny.component)
    for group, members in linear_groups(tiny.model).items():
        dense, entry = torch.cat([linear.weight for linear in members.values()]), tiny.weights[group]
        assert len(entry.loops) == (2 if ".1." in group else 0)
        keys = [group, *(f"{group}.loop_{loop}" for loop in range(len(entry.loops)))]
        for key, weight, scaling in zip(
            keys, (entry.shared, *entry.loops), (entry.input_scaling, *entry.loop_scalings), strict=True
        ):
            assert_same_bits(scaling, scalings[key].bfloat16())
            codes, scales, _ = oracles.pack((dense.float() / scaling.float()).bfloat16(), 8)
            assert_same_bits(weight.codes, codes)
            assert_same_bits(weight.scales, scales)


def test_dispatch_multiplies_the_activation_by_the_loops_scaling(tiny):
    model, x = seeded_model(TINY, "cpu"), Seeded("x").uniform((3, 43), torch.bfloat16)
    library.install(model, tiny.weights, loops=2)
    scaling = safetensors.torch.load_file(tiny.component)[f"{DOWN}.loop_1"].bfloat16()
    dense = oracles.pack((tiny.model.get_submodule(f"{DOWN}_proj").weight.float() / scaling.float()).bfloat16(), 8)[2]
    with library.in_loop(1):
        actual = model.get_submodule(f"{DOWN}_proj")(x)
    assert_same_bits(actual, torch.nn.functional.linear((x.float() * scaling.float()).bfloat16(), dense))


def test_smollm2_goes_through_pack_verify_load_and_dispatch(tmp_path):
    model = load_pretrained(SMOL, "cpu").model
    widths = {group: next(iter(layers.values())).in_features for group, layers in linear_groups(model).items()}
    scalings = {group: 1 + Seeded(group).uniform((width,), torch.float32, bound=0.2) for group, width in widths.items()}
    metadata = {"schema": "samebits.component/1", "model": SMOL, "revision": open_model(SMOL).revision}
    safetensors.torch.save_file(scalings, tmp_path / "mine", metadata | {"completed": "True", "full_run": "true"})
    packed = command(tmp_path, "pack", SMOL, "my bundlé", "--component", "mine")
    assert packed.code == 0, packed.output
    run = samebits(tmp_path, "verify", "my bundlé", "--against", SMOL)
    run.assert_verdict("pass")
    assert sum("rms_steps" in check.get("facts", {}) for check in run.receipt["checks"]) == 210

    bundle = load_bundle(tmp_path / "my bundlé", model, component=tmp_path / "mine", sha256=packed.output.split()[-1])
    tokens = torch.arange(100, 116)[None]
    original, expected = model(tokens).logits, library.dense_twin(model, bundle.weights)(tokens).logits
    library.install(model, bundle.weights)
    assert_same_bits(model(tokens).logits, expected)
    assert 0.9 < torch.cosine_similarity(expected.float(), original.float(), dim=2).mean() < 1


def test_how_the_model_is_cut_into_files_does_not_matter(tiny, tmp_path):
    state, where = tiny.model.state_dict(), {}
    for number in range(3):
        name, part = f"model-0000{number + 1}-of-00003.safetensors", dict(list(state.items())[number::3])
        safetensors.torch.save_file(part, tmp_path / name)
        where |= dict.fromkeys(part, name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    safetensors.torch.save_file({"other.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    write_bundle(tmp_path, tmp_path / "bundle", component=tiny.component, group_size=8)
    assert_same_weights(load_bundle(tmp_path / "bundle", tiny.source).weights, tiny.weights)


def test_a_bundle_of_the_first_format_still_opens():
    stored = ROOT / "tests/stored/bundle-1"
    bundle = load_bundle(stored / "bundle", stored / "model")
    dense = safetensors.torch.load_file(stored / "model/model.safetensors")["mlp.down_proj.weight"]
    weight, scaling = bundle.weights["mlp.down"].in_loop(1)
    assert scaling.tolist() == [4.0] * 12
    assert_same_bits(weight.dequantize(), oracles.pack(dense / 4, 8)[2])


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for group, entry in expected.items():
        assert len(actual[group].loops) == len(entry.loops)
        for loop in range(len(entry.loops) or 1):
            (weight, scaling), (right, right_scaling) = actual[group].in_loop(loop), entry.in_loop(loop)
            assert_same_bits(weight.dequantize(), right.dequantize())
            assert_same_bits(scaling, right_scaling)


def places_in(document, path=()):
    children = (
        document.items() if isinstance(document, dict) else enumerate(document) if isinstance(document, list) else ()
    )
    return [(path, document), *(place for key, child in children for place in places_in(child, (*path, key)))]


def edit_manifest(folder, data):
    document = json.loads((folder / "manifest.json").read_text())
    places = places_in(document)[1:]
    field = data.draw(st.sampled_from(sorted(document)))
    path, old = data.draw(st.sampled_from([place for place in places if place[0][0] == field]))
    parent = next(value for at, value in places_in(document) if at == path[:-1])
    alike = [value for at, value in places if at[-1] == path[-1] and value != old]
    nearby = [old + 1, old - 1, 2 * old] if type(old) is int else [not old] if type(old) is bool else []
    new = data.draw(
        st.sampled_from([*nearby, *alike[:5], *alike[-5:], "deleted", "doubled", None, 0, "", "partial", "float16"])
    )
    if new == "deleted":
        del parent[path[-1]]
    elif new == "doubled" and isinstance(parent, list):
        parent.append(old)
    else:
        parent[path[-1]] = new
    (folder / "manifest.json").write_text(json.dumps(document))


@settings(max_examples=500)
@given(
    st.data(),
    st.sampled_from(["flip", "truncate", "extend", "swap", "remove", "edit", "edit", "edit", "flip manifest"]),
)
def test_no_damaged_bundle_loads_with_wrong_weights(tiny, tmp_path_factory, data, damage):
    folder = tmp_path_factory.getbasetemp() / "damaged"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(tiny.bundle, folder)
    file, other = data.draw(st.permutations(sorted(folder.glob("*.safetensors"))))[:2]
    file = folder / "manifest.json" if damage == "flip manifest" else file
    content = bytearray(file.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    if damage == "edit":
        edit_manifest(folder, data)
    elif damage == "remove":
        file.unlink()
    elif damage == "swap":
        file.write_bytes(other.read_bytes())
        other.write_bytes(content)
    else:
        flipped = content[:place] + bytes([content[place] ^ 1 << data.draw(st.integers(0, 7))]) + content[place + 1 :]
        file.write_bytes({"truncate": content[:place], "extend": content + b"\0"}.get(damage, flipped))

    try:
        weights = load_bundle(folder, tiny.source).weights
    except REFUSED:
        weights = None
    try:
        passes = bool(verified(folder))
    except InputError:
        passes = False
    assert passes == (weights is not None)
    if weights is not None:
        assert damage in ("edit", "flip manifest")
        assert_same_weights(weights, tiny.weights)


def forge(folder, change_manifest=lambda manifest: None, change_tensors=lambda tensors: None):
    """As a faulty writer would: every digest is made to agree with the change."""
    manifest = json.loads((folder / "manifest.json").read_text())
    files = list(manifest["files"])
    change_manifest(manifest)
    binding = as_record(Manifest, manifest).binding()
    for file in files:
        tensors = safetensors.torch.load((folder / file["name"]).read_bytes())
        change_tensors(tensors)
        content = safetensors.torch.save(tensors, {"binding": binding})
        (folder / file["name"]).write_bytes(content)
        file.update(bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
    (folder / "manifest.json").write_text(json.dumps(manifest))


def without(manifest, name, *loops):
    manifest["projections"] = [p for p in manifest["projections"] if not (p["name"] == name and p["loop"] in loops)]


KEY = "model.layers.0.self_attn.k_proj"
FORGED_MANIFESTS = {
    "contradicts diagnostic": lambda m: m.update(status="partial"),
    "contradicts the component": lambda m: m.update(status="partial", diagnostic=True),
    "missing projections": lambda m: without(m, KEY, None),
    "extra projections": lambda m: m["projections"].append(
        m["projections"][0] | {"name": "model.layers.2.mlp.up_proj"}
    ),
    "duplicate projection": lambda m: m["projections"].append(m["projections"][0]),
    "duplicate file": lambda m: m["files"].append(m["files"][0]),
    "partial loop coverage": lambda m: without(m, "model.layers.1.self_attn.k_proj", 1),
    "packed_bytes": lambda m: m.update(packed_bytes=m["packed_bytes"] + 1),
    "the manifest needs torch.float16": lambda m: m.update(dtype="float16"),
    "must be 44 floats": lambda m: m["projections"][0].update(shape=[16, 44]),
    "lists no component": lambda m: m.update(component=None),
    "backbone's SHA-256": lambda m: m["backbone"].update(sha256="0" * 64),
}


@pytest.mark.parametrize("words", FORGED_MANIFESTS)
def test_each_rule_holds_even_where_the_digests_agree(tiny, copy, words):
    forge(copy, FORGED_MANIFESTS[words])
    with pytest.raises(DamagedData, match=words):
        load_bundle(copy, tiny.source, allow_diagnostic=True)
    assert words in verified(copy).failures[0].message


def on_key(part, change):
    return lambda tensors: tensors.update({n: change(t) for n, t in tensors.items() if n == f"{KEY}.{part}"})


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("not finite", on_key("scales", lambda scales: scales / 0)),
        (r"is torch.uint8 \[8, 16\]", on_key("codes", lambda codes: codes.view(8, 16))),
        ("disagree on whether it holds stray", lambda tensors: tensors.update(stray=torch.ones(1))),
    ],
)
def test_wrong_tensors_are_refused(tiny, copy, words, change):
    forge(copy, change_tensors=change)
    with pytest.raises(DamagedData, match=words):
        load_bundle(copy, tiny.source)


def test_a_wrongly_written_bundle_fails_against_its_source(tiny, copy):
    forge(copy, change_tensors=on_key("codes", lambda codes: codes >> 4 | codes << 4))
    assert verified(copy)
    (failure,) = verified(copy, tiny.source).failures
    assert (failure.name, failure.facts["cause"]) == (KEY, "nibble order")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("samebits.bundle/1", lambda text: text.replace("bundle/1", "bundle/2")),
        ("file in this folder", lambda text: text.replace('"weights-00000', '"../copy/weights-00000')),
        ("file in this folder", lambda text: text.replace('"component.s', '"/tmp/component.s')),
        ("limit of 64 MiB", lambda text: text + " " * (64 << 20)),
        ("limit of 64 levels", lambda text: "[" * 1_000_000),
        ("limit of 64 levels", lambda text: text.replace("{", '{"more": ' + "[" * 65 + "]" * 65 + ",", 1)),
    ],
)
def test_a_manifest_that_cannot_be_used_is_refused(tiny, copy, words, text):
    (copy / "manifest.json").write_text(text((copy / "manifest.json").read_text()))
    with pytest.raises(InputError, match=words):
        load_bundle(copy, tiny.source)


def test_the_pin_is_checked_before_the_manifest_is_parsed(tiny, copy):
    pin = load_bundle(copy, tiny.source).sha256
    assert pin == hashlib.sha256((copy / "manifest.json").read_bytes()).hexdigest()
    (copy / "manifest.json").write_text("not JSON")
    with pytest.raises(DamagedData, match=pin):
        load_bundle(copy, tiny.source, sha256=pin)


def test_a_file_replaced_after_it_was_hashed_is_not_read_again(tiny, copy, monkeypatch):
    from samebits.bundles import reading

    def read_and_spoil(folder, file, read=reading.read_verified):
        content = read(folder, file)
        (folder / file.name).write_bytes(bytes(file.bytes))
        return content

    monkeypatch.setattr(reading, "read_verified", read_and_spoil)
    assert_same_weights(load_bundle(copy, tiny.source).weights, tiny.weights)


def test_a_wrong_model_or_component_is_refused(tiny, tmp_path):
    other = seeded_model(TINY, "cpu")
    load_bundle(tiny.bundle, other.float())
    other.bfloat16().model.norm.weight[3] *= 2
    folder = save_model(other, tmp_path / "other")
    for model in (other, folder):
        with pytest.raises(InputError, match=r"wrong model.*model\.norm\.weight"):
            load_bundle(tiny.bundle, model)
    with pytest.raises(InputError, match="wrong model"):
        load_bundle(tiny.bundle, torch.nn.Linear(2, 2))
    assert "wrong model" in verified(tiny.bundle, folder).failures[0].message
    with pytest.raises(InputError, match="calibrated for model at revision"):
        write_bundle(folder, tmp_path / "bundle", component=tiny.component)
    assert not (tmp_path / "bundle").exists()
    with pytest.raises(InputError, match="not packed with the component"):
        load_bundle(tiny.bundle, tiny.source, component=save_seeded_component(other, folder, tmp_path / "theirs"))


def test_a_partial_calibration_gives_a_diagnostic_bundle(tiny, tmp_path):
    component = save_seeded_component(tiny.model, tiny.source, tmp_path / "partial", full_run=False)
    write_bundle(tiny.source, tmp_path / "bundle", component=component)
    with pytest.raises(InputError, match="allow_diagnostic"):
        load_bundle(tmp_path / "bundle", tiny.source)
    assert load_bundle(tmp_path / "bundle", tiny.source, allow_diagnostic=True).diagnostic
    assert verified(tmp_path / "bundle").verdict is Verdict.INCOMPLETE
    assert verified(tmp_path / "bundle", allow_diagnostic=True)


BAD_COMPONENTS = {
    "did not complete": lambda tensors, metadata: metadata.update(completed="false"),
    "`full_run` in its metadata": lambda tensors, metadata: metadata.pop("full_run"),
    "`schema` in its metadata": lambda tensors, metadata: metadata.update(schema="samebits.component/2"),
    "whole commit hash": lambda tensors, metadata: metadata.update(revision="main"),
    "covers 3 loops": lambda tensors, metadata: metadata.update(loops="3"),
    f"no scaling for {DOWN}": lambda tensors, metadata: tensors.pop(DOWN),
    "lacks loop 1": lambda tensors, metadata: tensors.pop(f"{DOWN}.loop_1"),
    "never runs": lambda tensors, metadata: tensors.update({f"{DOWN}.loop_2": torch.ones(43)}),
    "the component has stray": lambda tensors, metadata: tensors.update(stray=torch.ones(43)),
    "must be 43 floats": lambda tensors, metadata: tensors.update({DOWN: torch.ones(16)}),
    "positive and finite": lambda tensors, metadata: tensors[DOWN].index_fill_(0, torch.tensor([4]), 0),
}


@pytest.mark.parametrize("words", BAD_COMPONENTS)
def test_a_bad_component_is_refused(tiny, tmp_path, words):
    with safetensors.safe_open(tiny.component, "pt") as file:
        tensors, metadata = safetensors.torch.load(tiny.component.read_bytes()), file.metadata()
    BAD_COMPONENTS[words](tensors, metadata)
    safetensors.torch.save_file(tensors, tmp_path / "bad", metadata)
    with pytest.raises(InputError, match=words):
        write_bundle(tiny.source, tmp_path / "bundle", component=tmp_path / "bad")
    assert not (tmp_path / "bundle").exists()


def test_packing_never_overwrites(tiny, copy, tmp_path):
    before = {path: path.read_bytes() for path in copy.iterdir()}
    command(tmp_path, "pack", tiny.source, copy).assert_refused("never overwrites")
    (copy / "manifest.json").unlink()
    with pytest.raises(InputError, match="never overwrites"):
        write_bundle(tiny.source, copy)
    assert all(path.read_bytes() == before[path] for path in copy.iterdir())
    assert len(list(copy.iterdir())) == len(before) - 1


def test_a_weight_that_cannot_be_packed_leaves_nothing(tmp_path):
    weight = torch.ones(4, 8).index_fill_(0, torch.tensor([2]), torch.inf)
    write_model(tmp_path / "model", {"a.o_proj.weight": torch.ones(4, 8), "b.o_proj.weight": weight}, {})
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=r"b\.o_proj.*row 2"):
        write_bundle(tmp_path / "model", tmp_path / "empty")
    assert list((tmp_path / "empty").iterdir()) == []


def test_at_no_moment_of_packing_is_the_folder_a_bundle(tiny, tmp_path):
    """What a kill leaves is what is on disk at that moment."""
    moments = []
    write_bundle(
        tiny.source, tmp_path / "bundle", component=tiny.component,
        progress=lambda *_: moments.append(shutil.copytree(tmp_path / "bundle", tmp_path / str(len(moments)))),
    )  # fmt: skip
    assert len(moments) > 30
    for folder in moments:
        with pytest.raises(InputError, match="interrupted"):
            load_bundle(folder, tiny.source)
        with pytest.raises(InputError, match="interrupted"):
            verified(folder)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_pack_is_no_bundle_and_can_be_run_again(tiny, tmp_path, sent):
    out = tmp_path / "bundle"
    with subprocess.Popen([*COMMAND, "pack", str(open_model(SMOL).folder), str(out)], env=environment()) as process:
        while not any(out.glob("weights-*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="another pack"):
            write_bundle(tiny.source, out)
        process.send_signal(sent)
        process.send_signal(signal.SIGCONT)
    assert (process.returncode, out.exists()) == ((-9, True) if sent == signal.SIGKILL else (3, False))
    with pytest.raises(InputError):
        load_bundle(out, SMOL)
    write_bundle(tiny.source, out)
    assert sorted(path.name for path in out.iterdir()) == ["manifest.json", "weights-00000.safetensors"]
    assert verified(out, tiny.source)
