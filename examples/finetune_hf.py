"""Fine-tune a Hugging Face language model on text files, with lockstep under its Trainer.

    pip install '.[transformers]'
    lockstep run -n 2 examples/finetune_hf.py --data FILE ... [--model NAME] [--output DIR]

The model is distilbert/distilgpt2, from the Hugging Face Hub, unless --model names another or a
folder. With the same --output, it goes on from the last checkpoint, on any number of ranks.
"""

import argparse
import math
import sys
from pathlib import Path

import chardet
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

import lockstep
from lockstep.integrations.transformers import Trainer  # In place of transformers.Trainer.


def read_text(file: Path, encoding: str | None = None) -> str:
    """The text of `file`, with plain newlines."""
    try:
        raw = file.read_bytes()
        if not encoding:
            if not (encoding := chardet.detect(raw, max_bytes=sys.maxsize)["encoding"]):
                sys.exit(f"{file} does not look like text. If it is, name its --encoding.")
            print(f"Reading {file} as {encoding}; --encoding overrides that.")
        text = raw.decode(encoding).removeprefix("\ufeff")
    except OSError as error:
        sys.exit(f"cannot read {file}: {error.strerror}. --data takes text files.")
    except LookupError:
        sys.exit(f"--encoding {encoding} is not a text encoding that Python knows.")
    except UnicodeError:
        sys.exit(f"{file} is not valid {encoding}. Name its --encoding.")
    if "\0" in text:
        sys.exit(f"{file} does not look like text. If it is, name its --encoding.")
    if not text.strip():
        sys.exit(f"{file} is empty. Give --data a file with text in it.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cut_into_blocks(texts: list[str], tokenizer, context: int) -> list[dict[str, torch.Tensor]]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer(texts, verbose=False)["input_ids"]
    tokens = torch.cat([torch.tensor(ids + end, dtype=torch.long) for ids in encoded])
    if len(tokens) < context:
        sys.exit(f"the text has {len(tokens)} tokens, but --context is {context}. Lower that.")
    return [{"input_ids": block, "labels": block} for block in tokens.unfold(0, context, context)]


def last_checkpoint(folder: Path) -> tuple[int, str | None]:
    """The step and path of the newest whole checkpoint. Trainer writes this file last."""
    whole = (file.parent for file in folder.glob("checkpoint-*/trainer_state.json"))
    steps = ((path.name.removeprefix("checkpoint-"), str(path)) for path in whole)
    return max(((int(step), path) for step, path in steps if step.isdigit()), default=(0, None))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, nargs="+", action="extend", required=True, help="text files")
    add("--encoding", help="of the files; by default it is detected")
    usual = " (default %(default)s)"
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder" + usual)
    add("--output", type=Path, default="finetuned", help="for checkpoints and the result" + usual)
    add("--precision", choices=["fp32", "bf16", "fp16"], default="fp32", help="to train in" + usual)
    numbers = [
        ("--steps", 100, 1, "optimizer steps in all"),
        ("--batch-size", 4, 1, "blocks of text for each rank and forward"),
        ("--accumulate", 1, 1, "forwards in a step"),
        ("--context", 128, 2, "tokens in a block"),
        ("--lr", 5e-5, 0, "the learning rate"),
        ("--save-every", 50, 1, "steps between checkpoints"),
    ]
    for name, default, _, meaning in numbers:
        add(name, type=type(default), default=default, help=meaning + usual)
    options = parser.parse_args()
    for name, _, least, _ in numbers:
        if not least <= getattr(options, name[2:].replace("-", "_")) < math.inf:
            sys.exit(f"{name} must be a finite number, {least} or more.")
    return options


def main() -> None:
    options = parse_options()
    texts = [read_text(file, options.encoding) for file in options.data]
    done, checkpoint = last_checkpoint(options.output)
    if done >= options.steps:
        sys.exit(f"{options.output} is already at step {done}. Raise --steps, or change --output.")
    set_seed(0)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {options.model}: {str(error).strip().splitlines()[0]}")
    if options.context > (most := getattr(model.config, "max_position_embeddings", math.inf)):
        sys.exit(f"--context is {options.context}, but {options.model} takes at most {most}.")
    blocks = cut_into_blocks(texts, tokenizer, options.context)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make the folder {options.output}: {error.strerror}.")

    arguments = TrainingArguments(
        output_dir=str(options.output),
        use_cpu=not torch.cuda.is_available(),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=options.lr,
        bf16=options.precision == "bf16",
        fp16=options.precision == "fp16",
        logging_steps=max(1, options.steps // 10),
        save_steps=options.save_every,
        save_total_limit=2,
        dataloader_pin_memory=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(model, arguments, default_data_collator, blocks, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(
            f"saved in {options.output}; every rank has the weights {lockstep.fingerprint(model)}"
        )
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
