import json
from dataclasses import replace

import pytest
import torch

from commands import Run, run_command, samebits
from samebits import InputError
from samebits.core.files.prompts import read_prompts
from samebits.jobs.capture.sampling import Sampler
from samebits.jobs.capture.store import Capture
from samebits.jobs.replay.drafters import ModelDrafter
from samebits.models.pretrained import load_pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prompts_of(tmp_path, content, name="prompts.txt"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(prompt.text, prompt.family, prompt.split, prompt.sources) for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize(
    "saved", ["\ufeffone é\r\ntwo\r\n", "\n one é \n\n\ttwo", "one é\rtwo\r", "one é\n\ufefftwo\n"]
)
def test_plain_prompts_as_people_save_them(tmp_path, saved):
    assert prompts_of(tmp_path, saved) == prompts_of(tmp_path, "one é\ntwo\n")
    assert [text for text, *_ in prompts_of(tmp_path, saved)] == ["one é", "two"]


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_json_lines_as_people_save_them(tmp_path, name):
    saved = '\ufeff{ "Prompt": "a\u2028b", "family": " code ", "source": 17, "id": 1}\r\n\r\n'
    saved += '{"text": "c", "split": "dev", "sources": ["y", "x"]}'
    assert prompts_of(tmp_path, saved, name) == [
        ("a\u2028b", "code", "default", ("17",)),
        ("c", "default", "dev", ("x", "y")),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n\n", "no prompt"),
        ('{"prompt": "a"}\n{"prompt": "b"', "line 2"),
        ('[\n{"prompt": "a"}\n]', "one whole JSON object"),
        ('{"question": "a"}', '"prompt"'),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": "a", "family": ["b"]}', "family"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ("[" * 100_000, "line 1"),
        ("é".encode("cp1252"), "UTF-8"),
        ("a".encode("utf-16"), "UTF-8"),
        ("a".encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_prompts_are_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        prompts_of(tmp_path, content, "prompts.jsonl")


def capture(folder, name, *arguments, model=MODEL):
    options = ["--prompts", "prompts.txt", "--max-new-tokens", "16", "--dtype", "float32", "--device", "cpu"]
    return Run(*run_command(folder, "capture", model, *options, "--out", name, *arguments), folder / name)


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capture")
    (folder / "prompts.txt").write_text(f"Say only yes.\nName some rivers.\nContinue: {'one two three ' * 50}\n")
    run = capture(folder, "first", "--chat", "--taps", "0,7")
    assert run.code == 0, run.output
    return folder


@pytest.fixture(scope="module")
def model():
    return load_pretrained(MODEL, "cpu", "float32")


def test_a_padded_batch_records_what_each_sequence_gives_alone(captured, model):
    for info, data in Capture(captured / "first").read({0, 1, 2}):
        output = model.model(data.tokens[None].long(), output_hidden_states=True)
        logprobs = (output.logits[0, info.gen_start - 1 : -1] / 0.7).log_softmax(dim=1)
        # Float32 passes of different shapes add in different orders.
        torch.testing.assert_close(data.top_logprobs, logprobs.gather(1, data.top_ids.long()), atol=2e-3, rtol=0)
        torch.testing.assert_close(
            data.logprobs, logprobs.gather(1, data.tokens[info.gen_start :, None].long())[:, 0], atol=2e-3, rtol=0
        )
        taps = torch.stack([output.hidden_states[layer][0, data.tap_positions] for layer in (0, 7)], dim=1)
        torch.testing.assert_close(data.taps.float(), taps, atol=1e-2, rtol=2**-7)
        assert model.tokenizer.eos_token_id not in data.tokens[info.gen_start : -1]


def test_the_same_seed_gives_the_same_capture_and_nothing_is_overwritten(captured):
    assert capture(captured, "again", "--chat", "--taps", "0,7").code == 0
    assert Capture(captured / "again").digest == Capture(captured / "first").digest
    capture(captured, "first").assert_refused("never overwrites")
    capture(captured, "none", model=str(captured)).assert_refused("cannot be loaded")


def test_draws_follow_the_tempered_distribution(model):
    count, logits = 10_000, torch.tensor([0.0, 1.0, -torch.inf, 2.0])
    tokens, *_ = Sampler(model, 0.5, 0, 1, 2)._draw(
        logits.expand(count, -1), (torch.arange(count).double() + 0.5) / count
    )
    assert (tokens.bincount() - count * (logits / 0.5).softmax(dim=0)).abs().max() <= 1


def test_a_model_as_drafter_scores_what_its_logits_give(captured, model):
    accepted = []
    for info, data in Capture(captured / "first").read({0, 1, 2}):
        logits = model.model(data.tokens[None].long()).logits[0, info.gen_start - 1 : -1].bfloat16().double() / 0.7
        kept = logits.sort(dim=1, descending=True, stable=True).indices[:, :32]
        q = torch.zeros_like(logits).scatter(1, kept, logits.gather(1, kept).softmax(dim=1))
        ratios = (q.gather(1, data.tokens[info.gen_start :, None].long())[:, 0] / data.logprobs.exp()).clamp(max=1)
        accepted += [float(ratios[first : first + 5].cumprod(0).sum()) for first in range(1, len(ratios) - 4)]
    run = samebits(
        captured, "replay", "first", "--drafter", MODEL, "--stride", "1", "--dtype", "float32", "--device", "cpu"
    )
    run.assert_verdict("pass")
    overall = run.receipt["replay"]["scores"]["overall"]
    assert overall["anchors"] == len(accepted)
    # A logit on the edge of a bfloat16 step may round the other way in a pass of another shape.
    assert overall["sampled"]["mean"] == pytest.approx(sum(accepted) / len(accepted), abs=0.02)
    assert "rivers" not in json.dumps(run.receipt)


def test_a_model_with_other_tokens_is_refused(captured, model):
    target = Capture(captured / "first").manifest.target
    for change in ({"vocab_size": 50_257}, {"tokenizer": "0" * 64}):
        with pytest.raises(InputError, match="another vocabulary"):
            ModelDrafter(model, replace(target, **change))


@pytest.mark.gpu
def test_capture_and_replay_on_the_card(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(512)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, initializer_range=0.5, **sizes)).save_pretrained(tmp_path / "model")
    (tmp_path / "prompts.txt").write_text("5 6 7\n8\n")
    for name in ("first", "again"):
        run = capture(tmp_path, name, "--device", "cuda", "--taps", "1", model="model")
        assert run.code == 0, run.output
    assert Capture(tmp_path / "first").digest == Capture(tmp_path / "again").digest
    run = samebits(tmp_path, "replay", "first", "--drafter", "model", "--stride", "1")
    run.assert_verdict("pass")
    assert run.receipt["guard"]["lock"] == "taken"
    assert run.receipt["replay"]["scores"]["overall"]["sampled"]["mean"] > 4
