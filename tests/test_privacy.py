"""A receipt holds no secret, host, user or absolute path, and is otherwise as it was given."""

import hashlib
import json
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from commands import ROOT, samebits
from samebits import InputError, Result
from samebits.cli import app
from samebits.core.verdict import Outcome, Status
from samebits.jobs.receipt.privacy import Scrubber
from samebits.jobs.receipt.writer import ReceiptWriter

RANDOM = "Zq7Xw2Lk9Vb4Nm1Rt6Yp3Hs8Jd5Fg0Cc"


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("USER", "lovelace")
    monkeypatch.setenv("HOME", "/home/lovelace")
    monkeypatch.setattr(socket, "gethostname", lambda: "babbage7.lab.example")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))


def stored(folder):
    return "\n".join(path.read_text() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('File "/srv/ada king, countess/kernel.py", line 3', 'File "kernel.py", line 3'),
        ("at /opt/venv/lib/torch/nn.py:12 and (/data/x.bin)", "at nn.py:12 and (x.bin)"),
        (f"{Path.cwd()}/examples/a.py:norm in {Path.cwd()}", "examples/a.py:norm in ."),
        (f"{Path.cwd()}-old/a.py", "a.py"),
        ("cannot open /srv/ada king/My Old Models (copy)/x.bin: no such file", "cannot open x.bin: no such file"),
        ("error:/srv/a/x.bin PATH=/srv/b/bin:/srv/c/lib", "error:x.bin PATH=bin:lib"),
        ("cc -I/srv/a/include 2>/srv/b/log file:///srv/c/d", "cc -Iinclude 2>log d"),
        ("OSError('one\\n/srv/a/two') \x1b[1m/srv/b/three", "OSError('one\\ntwo') \x1b[1mthree"),
        ("/srv/o'brien/a and b/c, /srv/x.py or y/z", "a and b/c, x.py or y/z"),
        ("/home/lovelace/m/x, /home/lovelace, /home/somerville", "~/m/x, ~, <user>"),
        ("lovelace@babbage7 is babbage7.lab.example", "<user>@<host> is <host>"),
        (
            "https://me:p@s/s@hub.example/m?sig=a1&x=2 failed",
            "https://<secret>@hub.example/m?sig=<secret>&x=<secret> failed",
        ),
        ("url: /file?X-Amz-Signature=ab12 (gone)", "url: /file?X-Amz-Signature=<secret> (gone)"),
        (
            "unix:///srv/a/b.sock </srv/a/c> /srv/King, Ada/d /srv/a/e/ ../../home/ada/f",
            "unix://b.sock <c> d e/ ../../home/<user>/f",
        ),
        (f"access_token=abc key={RANDOM}", "access_token=<secret> key=<secret>"),
        ("redis://:pw@db:6379/0", "redis://<secret>@db:6379/0"),
        (f"hf_{RANDOM} ghp_{RANDOM} sk-proj-{RANDOM} AKIA{'A1' * 8}", "<secret> <secret> <secret> <secret>"),
        (f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}", "<secret>"),
        ("-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----!", "<secret>!"),
        ("{'Authorization': 'Basic bWU6cHc=', 'a': 1}", "{'Authorization': '<secret>', 'a': 1}"),
        (
            f"X-Api-Key: abc\nCookie: a=1; b=2\nBearer {RANDOM}",
            "X-Api-Key: <secret>\nCookie: <secret>\nBearer <secret>",
        ),
        ('password=banana, "client_secret": "two words"', 'password=<secret>, "client_secret": "<secret>"'),
        (
            f"f(hf_token='{RANDOM}') --db-password pw --token {RANDOM}",
            "f(hf_token='<secret>') --db-password <secret> --token <secret>",
        ),
    ],
)
def test_what_is_taken_out_of_a_message(text, scrubbed):
    assert Scrubber().text(text) == scrubbed
    assert Scrubber().text(scrubbed) == scrubbed  # a fleet scrubs its members' receipts again


@pytest.mark.parametrize(
    "text",
    [
        "https://pytorch.org/docs/a and K / 2 and a/b/c, 3 // 2, (a + b)/2/3, </b>, 10 GB/s",
        "https://hub.example:8080/org/model@main",
        "token=17, max_tokens=4096, pad_token='<pad>', unexpected token: '}', eos_token='<|im_end|>'",
        "Missing key: model.layers.0.mlp.weight; the password is wrong; task-specific-head-of-layer-1",
        "token=torch.int64, key=self_attn_layer_norm_1_weight",
        "reference/rows=17: 3 of 136 differ, is it 0x3f80? x=1",
        "TOKENIZERS_PARALLELISM is false, and MAX_TOKEN_COUNT is 8192000",
    ],
)
def test_ordinary_messages_are_left_alone(monkeypatch, text):
    for name, value in {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKEN_COUNT": "8192000", "NO_TOKEN": "1"}.items():
        monkeypatch.setenv(name, value)
    assert Scrubber().text(text) == text


@pytest.mark.parametrize("word", ["graph", "ray", "node", "seed", "reference", "pass", "cpu", "vm", "17"])
def test_a_user_host_or_password_that_is_an_everyday_word_damages_nothing(monkeypatch, word):
    receipt = json.loads((ROOT / "reports/published/receipt.json").read_text())
    monkeypatch.setenv("USER", word)
    monkeypatch.setenv("DB_PASSWORD", word)
    monkeypatch.setattr(socket, "gethostname", lambda: word)
    assert Scrubber().document(receipt) == receipt
    assert word not in Scrubber().text(f"ssh {word}@{word}")


def test_a_folder_that_exists_is_known_by_any_name(tmp_path):
    (folder := tmp_path / "notes of Ada, and v1.final drafts [old]").mkdir()
    assert Scrubber().text(f"cannot read {folder}/a.py or b/c") == "cannot read a.py or b/c"


@pytest.mark.parametrize(
    ("private", "text"),
    [
        ("opensesame", "x-opensesame-y"),
        ("from-the-file", "from-the-file"),
        ("proxy-pw", "proxy-pw"),
        ("w0rd", "pa%20ss%2Fw0rd"),
        ("hunter2", "https://me:hunter2@hub.example"),
        ("countess", "/srv/the countess/x"),
        ("lovelace", "lovelace/x"),
        ("babbage7", "babbage7"),
    ],
)
def test_no_string_reaches_any_file_unscrubbed(tmp_path, monkeypatch, private, text):
    variables = {"MY_API_KEY": "opensesame", "PGPASSWORD": "pa ss/w0rd", "A_PROXY": "http://me:proxy-pw@proxy"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "token").write_text("from-the-file\n")
    facts = {text: [text, {text: text}]}
    (tmp_path / "timings").write_text(json.dumps({"machine_info": facts, "benchmarks": [facts]}))
    result = Result("fleet", text, [Outcome(text, text, Status.FAIL, text, text, facts=facts)], [text], facts)
    writer = ReceiptWriter(tmp_path / "out")
    writer.begin(result)
    writer.keep_benchmarks(tmp_path / "timings")
    writer.keep("node-3f9c2a1b", json.loads((ROOT / "tests/stored/receipt-1.json").read_text()) | {"gaps": [text]})
    writer.end(result)
    assert private not in stored(tmp_path / "out")


def test_checks_keep_names_of_their_own_and_the_digest_covers_them_as_stored(tmp_path, monkeypatch):
    digest = hashlib.sha256(b"").hexdigest()
    monkeypatch.setenv("A_TOKEN", digest[:12])
    names = ["/srv/a/w", "w", "/srv/b/w", "/encoder/layer.0/MatMul"]
    ReceiptWriter(tmp_path).end(Result("diff", "", [Outcome("g", n, "pass", facts={"digest": digest}) for n in names]))
    receipt, kept = json.loads((tmp_path / "receipt.json").read_text()), ["w (2)", "w", "w (3)", names[-1]]
    assert [check["name"] for check in receipt["checks"]] == kept
    listing = "".join(f"pass {digest}  g: {name}\n" for name in sorted(kept))
    assert receipt["results_digest"] == hashlib.sha256(listing.encode()).hexdigest()


def test_the_values_of_engine_arguments_stay_out(tmp_path, monkeypatch):
    def refuse(run, request, timeout):
        raise InputError(f"vLLM does not take {request.engine_arguments}")

    monkeypatch.setattr("samebits.jobs.parity.job.compare_engine", refuse)
    for values in (["hf_token=sesame", "revision=skunkworks", 'extra={"a": ["pr\\\\oject"], "b": 8}'], ["sesame"]):
        arguments = [f"--engine-arg={value}" for value in values]
        assert CliRunner().invoke(app, ["parity", "model", *arguments, "--out", str(tmp_path)]).exit_code == 2
        assert not any(word in stored(tmp_path) for word in ("sesame", "skunkworks", "oject"))


def test_a_subjects_error_and_its_last_words_leak_nothing(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, torch, samebits\n"
        "os.environ['LATE_SECRET'] = 'from' + '-dotenv'\n"
        "def leaks(x):\n"
        "    raise RuntimeError(f'401 for https://me:hunter2@hub.example/m with '\n"
        "        + os.environ['HF_TOKEN'] + os.environ['LATE_SECRET'])\n"
        "def dies(x): print('my last' + ' words'); os.abort()\n"
        "rows = lambda rows, _: torch.ones(rows, 8)\n"
        "one, two = (samebits.Subject(lambda device, f=f: f, rows, lambda x: x) for f in (leaks, dies))"
    )
    run = samebits(tmp_path, "check", "mine.py", "--device", "cpu", "--case", "reference", HF_TOKEN="opensesame")
    assert "401 for" in stored(run.folder)
    assert not any(word in stored(run.folder) for word in ("hunter2", "opensesame", "from-dotenv", "my last words"))
    assert "my last words" in run.output
