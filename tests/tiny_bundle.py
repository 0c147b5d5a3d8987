"""The small bundle that the tests of bundles share."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from commands import Run, run_command
from samebits import DamagedData, InputError, Result, assert_same_bits, load_bundle, write_bundle
from samebits.inference.bundles import packing
from samebits.jobs.verify.verification import verify
from samebits.models.looped import SMALL, seeded_model
from samebits.models.saving import save_model, save_seeded_component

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
    return Run(*run_command(cwd, *arguments), cwd)


def verified(bundle, against=None, **options):
    verify(result := Result("verify", ""), str(bundle), against and str(against), **options)
    return result


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for group, entry in expected.items():
        assert len(actual[group].loops) == len(entry.loops)
        for loop in range(len(entry.loops) or 1):
            (weight, scaling), (right, right_scaling) = actual[group].in_loop(loop), entry.in_loop(loop)
            assert_same_bits(weight.dequantize(), right.dequantize())
            assert_same_bits(scaling, right_scaling)
