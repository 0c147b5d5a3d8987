"""Runs a changed model of transformers in the engine's place."""

from samebits.core.bits.seeded import Seeded
from samebits.models.parity import reference as references
from samebits.models.parity.matching import hold_against
from samebits.models.parity.recorder import Recorder

SCRIPT = references.Script([Seeded(length).integers(3, 511, (length,)).tolist() for length in (30, 9)], decoded=2)


def held_against(reference, model, lacking=None):
    """The model is without the sites that have `lacking` in their names."""

    def kept(trace):
        return {site: rows for site, rows in trace.items() if not lacking or lacking not in site}

    return hold_against(
        "", reference, {}, lambda feed: kept(references._run(model, SCRIPT, "cpu", Recorder(kept(feed))))
    )


def failing_layers(outcomes):
    return [outcome.name for outcome in outcomes if outcome.status != "pass"]
