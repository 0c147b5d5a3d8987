"""No damaged or mismatched bundle loads."""

import hashlib
import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny_bundle
from samebits import DamagedData, InputError, Verdict, load_bundle, write_bundle
from samebits.core.files.documents import validated
from samebits.inference.bundles.manifest import Manifest
from samebits.models.looped import seeded_model
from samebits.models.saving import save_model, save_seeded_component
from tiny_bundle import REFUSED, TINY, assert_same_weights, verified

tiny, copy = tiny_bundle.tiny, tiny_bundle.copy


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
    binding = validated(Manifest, manifest, "the manifest").binding()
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
    from samebits.inference.bundles import reading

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
