"""`samebits compare`."""

import hashlib
import itertools
import json
import os
import shutil

import pytest

from commands import ROOT
from in_process import samebits
from samebits import Result
from samebits.core.verdict import Outcome, Status
from samebits.jobs.receipt.writer import ReceiptWriter

STORED, PUBLISHED = ROOT / "tests/stored", ROOT / "reports/published"
CASES = [f"reference/rows={rows}" for rows in (1, 2, 10)]
SECONDS = itertools.count()  # so that no stored receipt is a copy of another


def seal(receipt):
    """Gives a changed receipt the verdict and the digest that docs/receipts.md defines."""
    checks = {f"{check['group']}: {check['name']}": check for check in receipt["checks"]}
    lines = [f"{c['status']} {c.get('facts', {}).get('digest', '')}  {title}\n" for title, c in sorted(checks.items())]
    statuses = {check["status"] for check in receipt["checks"]}
    verdict = "fail" if "fail" in statuses else "incomplete" if "not-run" in statuses or receipt["gaps"] else "pass"
    receipt["verdict"] = verdict if receipt["ended"] else "incomplete"
    receipt["results_digest"] = hashlib.sha256("".join(lines).encode()).hexdigest()


def store(folder, *changes, template="receipt-1.json", forge=None):
    receipt = json.loads((STORED / template).read_text()) | {"seconds": next(SECONDS)}
    for change in changes:
        change(receipt)
    seal(receipt)
    if forge:
        forge(receipt)
    folder.mkdir(parents=True)
    (folder / "receipt.json").write_text(json.dumps(receipt))
    return folder


@pytest.fixture
def runs(tmp_path):
    """runs(name=change, ...) stores changed copies of a receipt of `card`, and compares them."""

    def compare(**changes):
        return samebits(tmp_path, "compare", *(store(tmp_path / name, change) for name, change in changes.items()))

    return compare


def as_it_is(receipt):
    pass


def with_digest(frozen, digest="f" * 64):
    def change(receipt):
        facts = (check.get("facts", {}) for check in receipt["checks"])
        next(one for one in facts if "digest" in one and ("frozen" in one) == frozen)["digest"] = digest

    return change


def failing(receipt):
    receipt["checks"][0]["status"] = "fail"


def on_a_new_driver(change):
    return lambda receipt: (receipt["machine"]["card"].update(driver="999.1"), change(receipt))


def test_times_and_serial_numbers_are_not_compared(runs):
    def other_gpu(receipt):
        receipt["machine"]["card"]["uuid"], receipt["checks"][0]["seconds"] = "GPU-2", 99

    run = runs(old=as_it_is, new=other_gpu)
    run.assert_verdict("pass")
    assert run.receipt["stack_changes"] == {}


def test_a_changed_result_stands_beside_the_changed_driver(runs):
    run = runs(old=as_it_is, new=on_a_new_driver(failing))
    run.assert_verdict("fail")
    assert "driver differs: 580.178.04 in old; 999.1 in new" in run.output
    assert "pass: old\n  fail: new" in run.output
    assert "odd one out" not in run.output


def test_runs_may_agree_on_a_failure(runs):
    run = runs(old=failing, new=failing)
    run.assert_verdict("pass")
    assert "new: fail" in run.output


@pytest.mark.parametrize(("frozen", "verdict"), [(True, "fail"), (False, "pass")])
def test_across_stacks_only_frozen_digests_must_agree(runs, frozen, verdict):
    runs(old=as_it_is, new=on_a_new_driver(with_digest(frozen))).assert_verdict(verdict)


def test_the_odd_one_out_is_named(runs):
    run = runs(a=as_it_is, b=with_digest(False), c=as_it_is, d=on_a_new_driver(as_it_is))
    run.assert_verdict("fail")
    assert "odd one out: b\n" in run.output
    assert [one["group"] for one in run.receipt["runs"]] == [1, 2, 1, 1]


def test_a_check_cannot_hide_behind_another_of_its_name(runs):
    def twice(status):
        return lambda receipt: receipt["checks"].insert(0, receipt["checks"][0] | {"status": status})

    runs(old=twice("pass"), new=twice("fail")).assert_verdict("fail")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda r: r["checks"].pop(), "new did not run"),
        (lambda r: r.update(scope="cpu", checks=r["checks"][:1]), "new did not run"),
        (lambda r: r.update(source={"suites": "1"}, checks=r["checks"][:1]), "new did not run"),
        (lambda r: r["checks"][0].update(status="not-run"), "new did not run"),
        (lambda r: r.update(ended=False), "new never ended"),
        (lambda r: (failing(r), r.update(ended=False, checks=[])), "no check in common"),
        (lambda r: r["gaps"].append("no GPU"), "new did not cover its scope: no GPU"),
        (lambda r: [check.update(group="other") for check in r["checks"]], "no check in common"),
    ],
    ids=["lost", "other scope", "other suites", "not run", "killed", "killed early", "gap", "disjoint"],
)
def test_what_one_run_lacks_is_no_agreement(runs, change, words):
    run = runs(old=as_it_is, new=change)
    run.assert_verdict("incomplete")
    assert words in run.output


def test_a_whole_published_run_does_not_agree_with_a_filtered_one(tmp_path):
    run = samebits(tmp_path, "compare", PUBLISHED, STORED / "card-receipt-1.json")
    run.assert_verdict("incomplete")
    assert "did not run" in run.output


def test_two_runs_with_the_same_gap_are_incomplete(runs):
    def filtered(receipt):
        receipt.update(checks=receipt["checks"][:1], gaps=["the run was filtered"])

    runs(old=filtered, new=filtered).assert_verdict("incomplete")


@pytest.mark.parametrize("again", ["one", "one/receipt.json", "link", "hard.json", "copy", "laid-out.json"])
def test_a_run_is_not_compared_with_itself(tmp_path, again):
    receipt = store(tmp_path / "one") / "receipt.json"
    store(tmp_path / "other")
    (tmp_path / "link").symlink_to("one")
    (tmp_path / "hard.json").hardlink_to(receipt)
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    (tmp_path / "laid-out.json").write_text(json.dumps(json.loads(receipt.read_text()), indent=4, sort_keys=True))
    samebits(tmp_path, "compare", "one", "other", again).assert_refused("are one run")


def test_two_honest_runs_are_no_copies_even_if_their_times_are_equal(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        ReceiptWriter(tmp_path / name).end(Result("diff", "", [Outcome("tensor", "x", Status.PASS)]))
        file = tmp_path / name / "receipt.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"started": "2027-01-01T00:00:00", "seconds": 0}))
    samebits(tmp_path, "compare", "a", "b").assert_verdict("pass")


def test_a_fleet_is_not_compared_with_itself_or_with_its_own_gpu(tmp_path):
    fleet = shutil.copytree(PUBLISHED / "fleet", tmp_path / "fleet")
    samebits(tmp_path, "compare", fleet).assert_refused("two or more")
    samebits(tmp_path, "compare", fleet, PUBLISHED / "fleet").assert_refused("are one run")
    samebits(tmp_path, "compare", fleet, store(fleet / "node-960a1c05-gpu0")).assert_refused("different commands")


@pytest.mark.parametrize(
    ("change", "forge", "words"),
    [
        (failing, lambda r: r.update(verdict="pass"), "give fail"),
        (as_it_is, lambda r: r.update(verdict="fail"), "give pass"),
        (as_it_is, lambda r: r["gaps"].append("no GPU"), "give incomplete"),
        (as_it_is, lambda r: r.update(ended=False), "never ended"),
        (lambda r: r["checks"].clear(), as_it_is, "give incomplete"),
        (as_it_is, lambda r: r["checks"].pop(), "results_digest"),
        (as_it_is, lambda r: r.pop("results_digest"), "results_digest"),
        (as_it_is, with_digest(False), "results_digest"),
        (failing, lambda r: (r["checks"][0].update(status="pass"), r.update(verdict="pass")), "results_digest"),
        (failing, lambda r: r.update(subjects={"looped_model": {"verdict": "pass"}}), "on looped_model"),
    ],
)
def test_a_receipt_that_contradicts_itself_is_refused(tmp_path, change, forge, words):
    old, new = store(tmp_path / "old"), store(tmp_path / "new", change, forge=forge)
    samebits(tmp_path, "compare", old, new).assert_refused("contradicts itself", words)


def test_a_digest_that_the_release_scrubbed_after_hashing_is_no_contradiction(tmp_path):
    both = [store(tmp_path / name, with_digest(False, "/a/z"), forge=with_digest(False, "z")) for name in "ab"]
    samebits(tmp_path, "compare", *both).assert_verdict("pass")


def test_what_the_writer_stores_is_no_contradiction_however_the_run_ended(tmp_path):
    outcomes = [Outcome(str(tmp_path), f"{tmp_path}/x\x1b\udc80\ud800", Status.FAIL, facts={"digest": "ab"})]
    for name, write in {"ended": ReceiptWriter.end, "killed": ReceiptWriter.update}.items():
        writer, result = ReceiptWriter(tmp_path / name), Result("diff", "", outcomes)
        writer.folder.mkdir()
        write(writer, result)
    run = samebits(tmp_path, "compare", "ended", "killed")
    run.assert_verdict("incomplete")
    assert run.receipt["gaps"] == ["killed never ended"]


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("different commands", lambda r: r.update(command="check")),
        ("samebits.receipt/1", lambda r: r.update(schema="samebits.receipt/9")),
        ("cannot be used: machine", lambda r: r.update(machine=[1])),
        ("cannot be used: subjects.a.cases.b", lambda r: r.update(subjects={"a": {"cases": {"b": {}}}})),
    ],
)
def test_what_cannot_be_compared_is_refused(runs, words, change):
    runs(old=as_it_is, new=change).assert_refused(words)


@pytest.mark.parametrize("other", ["fifo", "loop", "/dev/zero", "missing"])
def test_what_is_no_file_is_refused_at_once(tmp_path, other):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to("loop")
    samebits(tmp_path, "compare", store(tmp_path / "one"), other).assert_refused(other)


def test_compare_never_overwrites_its_input(tmp_path, runs):
    runs(old=as_it_is, out=as_it_is).assert_refused("would overwrite")
    assert json.loads((tmp_path / "out/receipt.json").read_text())["command"] == "card"


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["here/last-week/card", "here/reports/card"], ["last-week/card", "reports/card"]),
        (["scratch/alice/before", "scratch/alice/after"], ["before", "after"]),
        (["scratch/alice/card", "scratch/bobby/card"], ["run 1", "run 2"]),
        (["here/home/alice/card", "here/home/bobby/card"], ["run 1", "run 2"]),
        (["home/alice", "home/bobby"], ["run 1", "run 2"]),
        (["here/carol.c-old", "here/new"], ["run 1", "run 2"]),
        (["here/nobody_old", "here/new"], ["run 1", "run 2"]),  # an account of every system
    ],
)
def test_runs_are_not_named_after_people(tmp_path, monkeypatch, folders, names):
    monkeypatch.setenv("USER", "carol.c")
    (tmp_path / "here").mkdir()
    stored = [store(tmp_path / folders[0]), store(tmp_path / folders[1], on_a_new_driver(failing))]
    run = samebits(tmp_path / "here", "compare", *stored)
    assert [one["name"] for one in run.receipt["runs"]] == names
    assert (f"run 1 is {stored[0]}" in run.output) == (names[0] == "run 1")
    shared = "".join(file.read_text() for file in run.folder.iterdir())
    assert not [person for person in ("alice", "bobby", "carol") if person in shared]


def cases(outputs="aaa", inputs="123"):
    recorded = {case: {"inputs": i * 64, "outputs": o * 64} for case, i, o in zip(CASES, inputs, outputs, strict=True)}
    return lambda receipt: receipt["subjects"]["double"].update(cases=recorded)


def machine(**facts):
    return lambda receipt: receipt["machine"].update(facts)


def gpu(name, **facts):
    return machine(card={"name": name, "driver": "1"} | facts)


def subject(**facts):
    return lambda receipt: receipt["subjects"]["double"].update(facts)


@pytest.fixture
def checks(tmp_path):
    """checks(name=[change, ...], ...) does as `runs` does, with a receipt of `check`."""

    def compare(**changes):
        stored = [store(tmp_path / name, *own, template="check-receipt-1.json") for name, own in changes.items()]
        run = samebits(tmp_path, "compare", *stored)
        run.said = next(check for check in run.receipt["checks"] if "same outputs" in check["name"]).get("message", "")
        return run

    return compare


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda r: r["machine"]["libraries"].update(torch="3"), "torch differs: 2.13.0+cpu in old; 3 in new"),
        (subject(source="e" * 64), "source of double differs"),
        (lambda r: r["extensions"].update(torch="e" * 64), "build of torch differs"),
        (machine(threads=64), "threads differs"),
        (as_it_is, "nothing that the receipts record has changed"),
    ],
)
def test_changed_outputs_fail_beside_what_changed(checks, change, words):
    run = checks(old=[cases()], new=[cases("abb"), change])
    run.assert_verdict("fail")
    assert "in 2 of 3 cases, first in reference/rows=2\n" in run.said
    assert words in run.said


def test_equal_outputs_pass_whatever_changed(checks):
    checks(old=[cases()], new=[cases(), gpu("H100"), subject(source="e")]).assert_verdict("pass")


def test_cases_with_other_inputs_are_left_out_and_counted(checks):
    run = checks(old=[cases()], new=[cases("aab", inputs="124")])
    run.assert_verdict("pass")
    assert "only 2 of its 3 cases" in run.output


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ([], "new has no digests of them, which the first release did not record"),
        ([subject(no_digests="two calls differ")], "new has no digests of them: two calls differ"),
        ([subject(cases={})], "in new, no case gave an output"),
        ([cases("bbb"), lambda r: r.update(seed=1)], "different seeds"),
        ([cases("bbb", inputs="456")], "no case has the same inputs"),
        ([lambda r: r["subjects"].clear()], "new does not have this subject"),
    ],
)
def test_outputs_that_cannot_be_compared_are_incomplete(checks, changes, words):
    run = checks(old=[cases()], new=changes)
    run.assert_verdict("incomplete")
    assert words in run.said


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (gpu("H100"), gpu("H200")),
        (gpu("H100", multiprocessors=132), gpu("H100", multiprocessors=16)),
        (as_it_is, gpu("H100")),
        (machine(vector_instructions="AVX2"), machine(vector_instructions="AVX512")),
        (as_it_is, machine(processor="Xeon")),
    ],
)
def test_unlike_devices_are_not_accused(checks, old, new):
    run = checks(old=[cases(), old], new=[cases("aab"), new])
    run.assert_verdict("incomplete")
    assert "between unlike devices, as they may, first in reference/rows=10" in run.said


def test_a_gpu_is_the_same_device_beside_another_processor(checks):
    checks(old=[cases(), gpu("H100")], new=[cases("aab"), gpu("H100"), machine(processor="Xeon")]).assert_verdict(
        "fail"
    )


@pytest.mark.parametrize(("last", "verdict", "odd"), [("bbb", "pass", []), ("bbc", "fail", ["e"])])
def test_in_a_mixed_fleet_each_gpu_is_held_to_its_own_kind(checks, last, verdict, odd):
    older, newer = [cases(), gpu("H100")], [cases("bbb"), gpu("H200")]
    run = checks(a=older, b=older, c=newer, d=newer, e=[cases(last), gpu("H200")])
    run.assert_verdict(verdict)
    assert [one["name"] for one in run.receipt["runs"] if one["odd"]] == odd
