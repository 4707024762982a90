"""`capture` on transformers' models, and on compiled ones."""

from unittest import mock

import pytest
import torch
from oracle import notices
from stand_in import graphs_on

import lockstep
from lockstep.capturing import function as policy
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks

DEVICES = ["cpu", "cuda"]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **SIZES))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(num_attention_heads=4, **SIZES))


def checkpointed():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(lora_dropout=0.1, task_type="CAUSAL_LM"))


def train(ctx, decorate, build, padded):
    from transformers import BatchEncoding

    torch.manual_seed(0)
    model = lockstep.DDP(build().to(ctx.device).train())
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = DistributedFusedAdam(trained, 0.01, eps=1e-3)
    data, losses = torch.Generator().manual_seed(ctx.rank), []

    @decorate
    def forward_backward(batch):
        loss = model(**batch).loss
        loss.backward()
        return loss.detach()

    for step in range(8):
        text = torch.randint(64, (4, 32), generator=data).to(ctx.device)[:, :16]
        batch = {"input_ids": text, "labels": text.clone()}
        if padded:
            batch["attention_mask"] = torch.ones_like(text)
            batch["attention_mask"][0, -1 - step % 4 :] = 0
        losses.append(forward_backward(BatchEncoding(batch)))
        optimizer.step()
        optimizer.zero_grad()
    return [*losses, *model.parameters()], forward_backward


def compare(ctx, *args, tolerance=0):
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        checking = mock.patch.object(policy, "FIRST_CHECK", 2)
        with graphs_on(ctx.device), notices() as said, checking:
            expected, _ = train(ctx, lambda function: function, *args)
            actual, function = train(ctx, lockstep.capture, *args)
    finally:
        torch.use_deterministic_algorithms(deterministic)
    assert not said
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    return function.replays


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("build", [llama, bert, lora, checkpointed])
@on_ranks(2, device=DEVICES)
def test_unmodified_transformers_models(ctx, build, padded):
    # With no mask and no cache, transformers takes another attention kernel under capture.
    same_kernels = padded or build is not checkpointed
    assert compare(ctx, build, padded, tolerance=0 if same_kernels else 1e-4) >= 4


@pytest.mark.parametrize("where", ["blocks", "whole"])
@on_ranks(1, device="cuda", timeout=400)
def test_compiled_models(ctx, where):
    def build():
        model = llama()
        for block in model.model.layers if where == "blocks" else ():
            block.compile()
        return torch.compile(model) if where == "whole" else model

    assert compare(ctx, build, True) >= 4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks([1, 2], device=DEVICES)
def test_the_trainer(ctx, tmp_path, precision):
    import transformers
    from accelerate.state import AcceleratorState

    from lockstep.integrations.transformers import Trainer

    text = torch.randint(64, (80, 16), generator=torch.Generator().manual_seed(0))
    mask = torch.ones(16, dtype=torch.long).index_fill(0, torch.tensor(15), 0)
    data = [{"input_ids": row, "labels": row, "attention_mask": mask} for row in text]
    outcomes = []
    for capture in (False, True):
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(0)
        settings = {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 2, precision: True}
        settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        settings |= {"use_cpu": ctx.device.type == "cpu", "report_to": "none", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(tmp_path), save_strategy="no", **settings)
        trainer = Trainer(llama(), arguments, None, data, data[:4], capture=capture)
        with graphs_on(ctx.device), notices() as said:
            outcomes.append([trainer.train().training_loss, *trainer.model.parameters()])
        assert not [text for text in said if "eager" in text]
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert trainer.replays >= 11
