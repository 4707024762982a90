"""Models and batches for benchmarks of whole steps. Weights are random, so nothing is downloaded.

Each has a tiny form, which only shows that a benchmark runs.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from gpt import GPT2
from torch import Tensor, nn


class Instance(NamedTuple):
    model: nn.Module  # `model(*batch)` is the loss.
    batch: tuple[Tensor, ...]
    blocks: Iterable[nn.Module]  # What FSDP2 shards one by one.
    reads_unless_capturing: bool = False  # Whether it waits for the GPU unless told of a capture.


class Workload(NamedTuple):
    title: str
    make: Callable[[bool], Instance]

    def build(self, device: torch.device, tiny: bool) -> Instance:
        torch.manual_seed(0)
        with device:
            return self.make(tiny)


class LanguageModel(nn.Module):
    """A model of transformers', predicting its own input."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, text: Tensor) -> Tensor:
        return self.inner(input_ids=text, labels=text).loss


class Classifier(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        logits = self.inner(images.to(self.inner.conv1.weight.dtype))
        return F.cross_entropy(logits.float(), labels)


class Chain(nn.Sequential):
    def forward(self, batch: Tensor) -> Tensor:
        return super().forward(batch.to(self[0].weight.dtype)).square().mean()


def gpt2(rows: int, tiny: bool) -> Instance:
    model = GPT2(layers=2, width=64, vocabulary=256) if tiny else GPT2()
    text = torch.randint(256, (rows, 16)) if tiny else torch.randint(50257, (rows, 1024))
    return Instance(model, (text,), model.blocks)


def llama(tiny: bool) -> Instance:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=60 if tiny else 960,
        intermediate_size=64 if tiny else 2560,
        num_hidden_layers=2 if tiny else 32,
        num_attention_heads=15,
        num_key_value_heads=5,
        vocab_size=256 if tiny else 49152,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    text = torch.randint(config.vocab_size, (4, 16 if tiny else 1024))
    return Instance(LanguageModel(model), (text,), model.model.layers, True)


def bert(tiny: bool) -> Instance:
    from transformers import BertConfig, BertForMaskedLM

    small = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
    model = BertForMaskedLM(BertConfig(**small) if tiny else BertConfig())
    text = torch.randint(model.config.vocab_size, (4, 16) if tiny else (32, 128))
    return Instance(LanguageModel(model), (text,), model.bert.encoder.layer)


def resnet(tiny: bool) -> Instance:
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 1, 1, 1] if tiny else [3, 4, 6, 3])
    model.to(memory_format=torch.channels_last)
    images = torch.randn((2, 3, 32, 32) if tiny else (64, 3, 224, 224))
    batch = images.to(memory_format=torch.channels_last), torch.randint(1000, (len(images),))
    blocks = [module for module in model.modules() if isinstance(module, Bottleneck)]
    return Instance(Classifier(model), batch, blocks)


def small_tensors(tiny: bool) -> Instance:
    model = Chain(*(nn.Linear(64, 64) for _ in range(10 if tiny else 1000)))
    return Instance(model, (torch.randn(8, 64),), ())


WORKLOADS = {
    "gpt2-8": Workload("GPT-2 medium, 8 x 1,024 tokens", partial(gpt2, 8)),
    "gpt2-2": Workload("GPT-2 medium, 2 x 1,024 tokens", partial(gpt2, 2)),
    "llama": Workload("Llama 360M, 4 x 1,024 tokens", llama),
    "bert": Workload("BERT-base, 32 x 128 tokens", bert),
    "resnet": Workload("ResNet-50, 64 images, channels last", resnet),
    "tensors": Workload("2,000 tensors", small_tensors),
}
