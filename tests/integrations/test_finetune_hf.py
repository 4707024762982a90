"""examples/finetune_hf.py, with a tiny model in a local folder."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lockstep.testing import on_ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_hf.py"
WESTERN = "Größe, café and naïve.\nOne more line of it.\n" * 20
TEXTS = {
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "latin-1"], WESTERN),
    "cp1251": "Это простой текст на русском языке, который нужно прочитать.\n" * 20,
    "iso2022_jp": "これは日本語で書かれた簡単な文章です。\n" * 20,
    "shift_jis": "これは日本語で書かれた簡単な文章です。\n" * 20,
}


def example():
    pytest.importorskip("chardet", "7.8")
    spec = importlib.util.spec_from_file_location("finetune_hf", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(*arguments):
    with mock.patch.object(sys, "argv", [str(SCRIPT), *map(str, arguments)]):
        example().main()


def prepare(ctx, folder):
    """Write a model and a text, and return the arguments that name them."""
    from tokenizers.pre_tokenizers import ByteLevel
    from trainer_runs import tiny_gpt
    from transformers import GPT2Tokenizer

    if ctx.rank == 0:
        tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        vocabulary = {token: number for number, token in enumerate(tokens)}
        GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "model")
        tiny_gpt(len(tokens)).save_pretrained(folder / "model")
        (folder / "text").write_text(WESTERN, encoding="utf-8")
    dist.barrier()
    return ["--model", folder / "model", "--output", folder / "out", "--context", 16]


@on_ranks(2)
def test_it_learns_saves_and_goes_on(ctx, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def history(step):
        file = tmp_path / "out" / f"checkpoint-{step}" / "trainer_state.json"
        return json.loads(file.read_text())["log_history"]

    arguments = [*prepare(ctx, tmp_path), "--data", tmp_path / "text", "--lr", 0.02]
    with mock.patch("accelerate.Accelerator.end_training", lambda self: dist.barrier()):
        run(*arguments, "--steps", 10)
        first = history(10)
        (tmp_path / "out" / "checkpoint-11").mkdir(exist_ok=True)  # As a kill would leave it.
        run(*arguments, "--steps", 12, "--precision", "bf16")
    with pytest.raises(SystemExit, match="already at step 12"):
        run(*arguments, "--steps", 12)
    assert history(12)[:10] == first
    tokens = AutoTokenizer.from_pretrained(tmp_path / "out")(WESTERN[:12], return_tensors="pt")
    with torch.no_grad():
        before, after = (
            AutoModelForCausalLM.from_pretrained(folder)(**tokens, labels=tokens.input_ids).loss
            for folder in (tmp_path / "model", tmp_path / "out")
        )
    assert after < before - 1


@on_ranks(2)
def test_any_encoding_and_line_ending_reads_the_same(ctx, tmp_path):
    read_text, file = example().read_text, tmp_path / str(ctx.rank)
    for encoding, text in TEXTS.items():
        for newline in ("\n", "\r\n", "\r"):
            file.write_bytes(text.replace("\n", newline).encode(encoding))
            assert read_text(file) == text, encoding
    late = "Plain words, for longer than a detector usually reads.\n" * 10_000 + "café déjà\n"
    for encoding in ("utf-8", "cp1252"):
        file.write_bytes(late.encode(encoding))
        assert read_text(file) == late, encoding
    file.write_bytes("é".encode("cp437"))
    assert read_text(file, "cp437") == "é"


@on_ranks(2)
def test_bad_input_gets_one_line(ctx, tmp_path):
    arguments = prepare(ctx, tmp_path)
    text, folder = tmp_path / "text", tmp_path / str(ctx.rank)
    folder.mkdir()
    contents = {"empty": b"", "blank": b" \r\n", "short": b"abc", "binary": bytes(range(256)) * 4}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    for more, words in [
        ([folder / "absent"], "cannot read .*absent"),
        ([folder], "cannot read"),
        ([text, folder / "empty"], "empty is empty"),
        ([folder / "blank"], "blank is empty"),
        ([folder / "short"], "has 4 tokens"),
        ([folder / "binary"], "does not look like text"),
        ([text, "--encoding", "ascii"], "not valid ascii"),
        ([text, "--encoding", "nothing"], "--encoding nothing"),
        ([text, "--model", folder], "cannot load --model"),
        ([text, "--context", 17], "at most 16"),
        ([text, "--steps", 0], "--steps must be"),
        ([text, "--output", text], "cannot make the folder"),
    ]:
        with pytest.raises(SystemExit, match=words) as caught:
            run(*arguments, "--data", *more)
        assert "\n" not in str(caught.value)
