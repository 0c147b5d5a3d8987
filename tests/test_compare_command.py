"""`samebits compare`."""

import copy
import json

import pytest

from commands import ROOT, samebits

FIRST_RECEIPT = ROOT / "tests/stored/receipt-1.json"


@pytest.fixture
def runs(tmp_path):
    """runs(name=change, ...) stores changed copies of a receipt of the first format, and compares them."""

    def compare(**changes):
        for name, change in changes.items():
            change(receipt := copy.deepcopy(json.loads(FIRST_RECEIPT.read_text())))
            (tmp_path / name).mkdir()
            (tmp_path / name / "receipt.json").write_text(json.dumps(receipt))
        return samebits(tmp_path, "compare", *changes)

    return compare


def as_it_is(receipt):
    pass


def with_digest(frozen):
    def change(receipt):
        facts = (check.get("facts", {}) for check in receipt["checks"])
        next(one for one in facts if "digest" in one and ("frozen" in one) == frozen)["digest"] = "f" * 64

    return change


def on_a_new_driver(change):
    return lambda receipt: (receipt["machine"]["card"].update(driver="999.1"), change(receipt))


def test_times_and_serial_numbers_are_not_compared(runs):
    def other_card(receipt):
        receipt["machine"]["card"]["uuid"], receipt["checks"][0]["seconds"] = "GPU-2", 99

    run = runs(old=as_it_is, new=other_card)
    run.assert_verdict("pass")
    assert run.receipt["stack_changes"] == {}


def test_a_changed_result_stands_beside_the_changed_driver(runs):
    run = runs(old=as_it_is, new=on_a_new_driver(lambda receipt: receipt["checks"][0].update(status="fail")))
    run.assert_verdict("fail")
    assert "driver differs: 580.178.04 in old; 999.1 in new" in run.output
    assert "pass: old\n  fail: new" in run.output
    assert "odd one out" not in run.output


@pytest.mark.parametrize(("frozen", "verdict"), [(True, "fail"), (False, "pass")])
def test_across_stacks_only_frozen_digests_must_agree(runs, frozen, verdict):
    runs(old=as_it_is, new=on_a_new_driver(with_digest(frozen))).assert_verdict(verdict)


def test_the_odd_one_out_is_named(runs):
    run = runs(a=as_it_is, b=with_digest(False), c=as_it_is, d=on_a_new_driver(as_it_is))
    run.assert_verdict("fail")
    assert "odd one out: b\n" in run.output
    assert [one["group"] for one in run.receipt["runs"]] == [1, 2, 1, 1]


@pytest.mark.parametrize(
    "change",
    [lambda r: r["checks"].pop(), lambda r: r["checks"][0].update(status="not-run"), lambda r: r.update(ended=False)],
    ids=["lost", "not run", "killed"],
)
def test_what_one_run_lacks_is_no_agreement(runs, change):
    runs(old=as_it_is, new=change).assert_verdict("incomplete")


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("different commands", lambda r: r.update(command="check")),
        ("samebits.receipt/1", lambda r: r.update(schema="samebits.receipt/9")),
        ("cannot be used: machine", lambda r: r.update(machine=[1])),
    ],
)
def test_what_cannot_be_compared_is_refused(runs, words, change):
    runs(old=as_it_is, new=change).assert_refused(words)


def test_compare_never_overwrites_its_input(tmp_path, runs):
    runs(old=as_it_is, out=as_it_is).assert_refused("would overwrite")
    assert json.loads((tmp_path / "out/receipt.json").read_text())["command"] == "card"
