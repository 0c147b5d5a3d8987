"""A calibrated looped model goes through pack, verify, load and dispatch. On a GPU it has Ouro's widths."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from samebits import DamagedData, Result, assert_same_bits, find_difference, install, load_bundle, write_bundle
from samebits.core.bits.digest import tensor_digest
from samebits.core.bits.seeded import Seeded
from samebits.jobs.verify.verification import verify
from samebits.models.looped import OURO_1_4B, SMALL, seeded_model, twin_states
from samebits.models.saving import save_model, save_seeded_component

pytestmark = pytest.mark.spread("bundles")


@pytest.fixture(scope="module")
def packed(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    model = seeded_model(replace(OURO_1_4B, layers=2, vocab_size=1024) if device == "cuda" else SMALL, device)
    source = save_model(model, folder / "model")
    component = save_seeded_component(model, source, folder / "component.safetensors")
    written = write_bundle(source, folder / "bundle", component=component, device=device)
    yield SimpleNamespace(model=model, source=source, bundle=folder / "bundle", written=written)
    shutil.rmtree(folder)


@pytest.mark.parametrize("judged_on", ["the same device", "the CPU"])
def test_verifies_against_its_source(packed, device, judged_on, record):
    """Verifying packs again and demands the same bytes, so the GPU's bundle is also the CPU's."""
    result = Result("verify", "")
    verify(result, str(packed.bundle), str(packed.source), device="cpu" if judged_on == "the CPU" else device)
    assert result
    assert sum("rms_steps" in outcome.facts for outcome in result.outcomes) == 7 + 7 * 5
    record(digest=packed.written.sha256)


def test_equals_its_dense_twin_at_every_loop(packed, device, record):
    model = seeded_model(packed.model.config, device)
    bundle = load_bundle(packed.bundle, model)
    variants = bundle.weights["model.layers.1.mlp.down"].loops
    assert find_difference(variants[0].codes, variants[3].codes).count > variants[0].codes.numel() // 2
    steps = Seeded("tokens").integers(0, 511, (2, 26)).to(device).split([24, 1, 1], dim=1)
    expected = twin_states(model, bundle.weights, steps)

    install(model, bundle.weights, loops=bundle.loops)
    cache = model.new_cache()
    for number, (step, states) in enumerate(zip(steps, expected, strict=True)):
        for loop, (actual, state) in enumerate(zip(model(step, cache), states, strict=True)):
            assert state.isfinite().all()
            assert_same_bits(actual, state, what=f"step {number}, output {loop}")
    record(digest=tensor_digest(*expected[-1]))


def test_one_flipped_bit_is_refused(packed, tmp_path):
    damaged = shutil.copytree(packed.bundle, tmp_path / "damaged")
    file = damaged / packed.written.manifest.files[-1].name
    content = torch.from_file(str(file), shared=True, size=file.stat().st_size, dtype=torch.uint8)
    content[-7] ^= 1
    with pytest.raises(DamagedData, match="SHA-256"):
        load_bundle(damaged, packed.source)
    shutil.rmtree(damaged)
