"""Small training tasks for `torch_updates.py`. Each has a variant for choosing settings, with other data and sizes.

A task draws a global batch as 8 equal parts, which the ranks share out. So a seed gives the same batches on any
number of ranks, and dense training is the same run on all of them.
"""

import ast
import copy
import re
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

PARTS = 8
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


@dataclass
class Task:
    make_model: Callable  # its forward takes the inputs and returns logits
    inputs: torch.Tensor
    targets: torch.Tensor
    held_out: tuple
    steps: int
    batch: int  # over all ranks
    lr: float  # the middle of the three rates that dense AdamW tries
    by_class: bool = False

    def batches(self, seed):
        """Row numbers of the shape (steps, batch). No row returns before all the rows of its part have been used."""
        generator = torch.Generator().manual_seed(seed)
        rows = torch.randperm(len(self.targets), generator=generator)
        if self.by_class:
            rows = rows[self.targets[rows].argsort(stable=True)]
        needed, parts = self.steps * self.batch // PARTS, []
        for part in rows.tensor_split(PARTS):
            epochs = [part[torch.randperm(len(part), generator=generator)] for _ in range(needed // len(part) + 1)]
            parts.append(torch.cat(epochs)[:needed].view(self.steps, -1))
        return torch.cat(parts, dim=1)

    def rate(self, step):
        """A warm-up over a twentieth of the steps, then a linear fall to zero."""
        return min((step + 1) / (self.steps / 20), (1 - step / self.steps) / 0.95)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, mask):
        query, key, value = self.attend(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT * query.shape[-1] ** -0.5 + mask).softmax(-1)
        x = x + self.project((weights @ value).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class LanguageModel(nn.Module):
    def __init__(self, width, layers, context, heads=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Parameter(0.02 * torch.randn(context, width))
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = torch.full((context, context), -torch.inf).triu(1)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places
        for block in self.blocks:
            x = block(x, self.mask)
        return self.head(x)


def docstrings(folder):
    """Those of a folder's modules, classes and functions, without its tests."""
    kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for path in sorted(folder.glob("*.py")):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        yield from filter(None, (ast.get_docstring(node) for node in nodes if isinstance(node, kinds)))


def language(text, width, layers, context, **sizes):
    letters = torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore")))
    windows = letters.unfold(0, context + 1, context)
    held = torch.arange(len(windows)) // 32 % 20 == 0  # runs of 32 windows
    train, test = windows[~held], windows[held][:1024]
    make = lambda: LanguageModel(width, layers, context)  # noqa: E731
    return Task(make, train[:, :-1], train[:, 1:], (test[:, :-1], test[:, 1:]), **sizes)


def images(widths, held_out, **sizes):
    from thinwire.experiments.reproductions.datasets import DEBIAN_FASHION_MNIST, read_fashion_mnist

    def read(part, count):
        pixels, labels = read_fashion_mnist(DEBIAN_FASHION_MNIST, part, count)
        return (torch.tensor(pixels, dtype=torch.float32) - 0.286) / 0.353, torch.tensor(labels)

    def make():
        layers = [nn.Linear(*pair) for pair in zip([784, *widths], [*widths, 10], strict=True)]
        return nn.Sequential(*(part for layer in layers for part in (nn.ReLU(), layer)))[1:]

    pixels, labels = read("train", 60_000)
    if held_out == "test":
        return Task(make, pixels, labels, read("t10k", 10_000), by_class=True, **sizes)
    return Task(make, pixels[:50_000], labels[:50_000], (pixels[50_000:], labels[50_000:]), by_class=True, **sizes)


class Classifier(nn.Module):
    """A pretrained encoder without dropout, its word embeddings frozen, under a new output layer."""

    def __init__(self, encoder, classes):
        super().__init__()
        self.encoder, self.head = copy.deepcopy(encoder), nn.Linear(encoder.config.hidden_size, classes)
        self.encoder.embeddings.word_embeddings.requires_grad_(False)
        self.encoder.embeddings.position_embeddings.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.encoder.encoder(self.encoder.embeddings(tokens)).last_hidden_state.mean(1))


def fine_tuning(model, layers, package, context, **sizes):
    """Which part of a package does a run of words from its docstrings come from?"""
    from transformers import AutoModel, BertTokenizer

    encoder = AutoModel.from_pretrained(model, add_pooling_layer=False, attn_implementation="eager")
    del encoder.encoder.layer[layers:]
    tokenizer = BertTokenizer.from_pretrained(model).backend_tokenizer
    classes = []
    for folder in sorted(Path(find_spec(package).origin).parent.glob("[a-z]*/")):
        words = " ".join(re.findall("[A-Za-z]+", " ".join(docstrings(folder))))
        tokens = torch.tensor(tokenizer.encode(words, add_special_tokens=False).ids)
        if len(tokens) > 500 * context:
            classes.append(tokens.unfold(0, context, context)[:4000])
    inputs, targets = torch.cat(classes), torch.cat([torch.full((len(rows),), at) for at, rows in enumerate(classes)])
    held = torch.arange(len(inputs)) // 16 % 10 == 0
    make = lambda: Classifier(encoder, len(classes))  # noqa: E731
    return Task(make, inputs[~held], targets[~held], (inputs[held], targets[held]), **sizes)


@cache
def load(name):
    library = Path(sysconfig.get_path("stdlib"))
    match name:
        case "language":
            from pydoc_data.topics import topics

            text = " ".join([*dict.fromkeys(topics.values()), *docstrings(library)])
            return language(text, 64, 2, 32, steps=1024, batch=16, lr=3e-3)
        case "language-tuning":
            text = " ".join(path.read_text() for path in sorted(library.glob("[a-f]*.py")))
            return language(text, 48, 2, 16, steps=768, batch=32, lr=3e-3)
        case "fashion":
            return images([128], "test", steps=1536, batch=128, lr=3e-3)
        case "fashion-tuning":
            return images([48, 48], "training", steps=1024, batch=64, lr=3e-3)
        case "pretrained":
            return fine_tuning(BERT_TINY, 2, "scipy", 8, steps=512, batch=32, lr=1e-3)
        case "pretrained-tuning":
            return fine_tuning(BERT_TINY, 1, "sklearn", 8, steps=384, batch=32, lr=1e-3)
