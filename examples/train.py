"""Train a tiny GPT on the CPU, on a mix of two outputs. It needs the package torchdata.

    python examples/train.py outputs/en outputs/fr                    # Run it again to resume from the checkpoint.
    torchrun --standalone --nproc-per-node 2 examples/train.py outputs/en outputs/fr
    python examples/train.py outputs/en outputs/fr --explain 17       # Print the documents behind step 17.

Both outputs need the same tokenizer, and a validation split (`val_fraction`).
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tokprep import TokenDataset, TokenMix, TokenSampler

SEQ_LEN = 128
STEP_ROWS = 8  # Of all ranks together, so a step has the same rows on 1, 2, 4 or 8 ranks.
VALIDATION_ROWS = 32
IGNORED = -100  # The label of padding, and of what a conversation does not train.


class TinyGPT(nn.Module):
    def __init__(self, vocab_size, width=64):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(SEQ_LEN, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, batch):
        """Return the loss of each token but the first, in nats. It is 0 where the label is ignored."""
        ids, targets = batch["input_ids"][:, :-1], batch["labels"][:, 1:]
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        hidden = self.layers(self.tokens(ids) + self.positions.weight[: ids.shape[1]], causal, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten(), reduction="none")


def make_mix(datasets, steps):
    """Mostly the first output, and for the last quarter of the steps, both alike."""
    first, second = datasets
    late_rows = math.ceil(steps / 4) * STEP_ROWS
    stages = [(steps * STEP_ROWS - late_rows, {first: 3, second: 1}), (late_rows, {first: 1, second: 1})]
    return TokenMix(datasets, stages)


def train(model, mix, checkpoint, last_step):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    assert STEP_ROWS % ranks == 0, f"the number of ranks has to divide {STEP_ROWS}"
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = StatefulDataLoader(mix, batch_size=STEP_ROWS // ranks, sampler=TokenSampler(mix, shuffle=False))
    stateful = {"model": model, "optimizer": optimizer, "loader": loader}
    steps_done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        steps_done = saved["step"]
        for name, part in stateful.items():
            part.load_state_dict(saved[name])

    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    for step, batch in zip(range(steps_done + 1, last_step + 1), loader, strict=False):
        nats = parallel(batch).sum()
        totals = torch.stack([nats.detach(), (batch["labels"][:, 1:] != IGNORED).sum()])
        if ranks > 1:
            dist.all_reduce(totals)
        all_nats, all_targets = totals[0], totals[1].clamp(min=1)
        (nats * ranks / all_targets).backward()  # DistributedDataParallel averages the ranks' gradients.
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} loss {all_nats / all_targets:.6f}", flush=True)
        if rank == 0 and (step % 20 == 0 or step == last_step):  # The loader's state is the same on every rank.
            draft = checkpoint.with_suffix(".draft")
            torch.save({"step": step} | {name: part.state_dict() for name, part in stateful.items()}, draft)
            draft.replace(checkpoint)


@torch.no_grad()
def bits_per_byte(model, dataset):
    """Return the loss on a data set's first rows, in a unit that does not depend on the tokenizer."""
    token_bytes = torch.from_numpy(dataset.token_bytes)
    nats = text_bytes = 0
    for batch in DataLoader(dataset, STEP_ROWS, sampler=range(min(len(dataset), VALIDATION_ROWS))):
        targets = batch["labels"][:, 1:].flatten()
        lengths = token_bytes[targets.clamp(min=0)] * (targets != IGNORED)
        nats += model(batch)[lengths > 0].sum()  # Special tokens have no bytes, so their loss is left out too.
        text_bytes += lengths.sum()
    return nats / math.log(2) / text_bytes


def explain(mix, datasets, step):
    for position in range((step - 1) * STEP_ROWS, step * STEP_ROWS):
        name, row = mix.locate(position)
        print(f"{name}, row {row}: {datasets[name].origins(row)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("outputs", nargs=2, help="two outputs of tokprep")
    parser.add_argument("--steps", type=int, default=100, help="the length of the whole run")
    parser.add_argument("--stop-after", type=int, metavar="STEP", help="save a checkpoint and stop early")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--explain", type=int, metavar="STEP", help="print where a step's rows came from, and stop")
    options = parser.parse_args()

    datasets = {path: TokenDataset(path, SEQ_LEN, labels=True) for path in options.outputs}
    mix = make_mix(datasets, options.steps)
    if options.explain:
        explain(mix, datasets, options.explain)
        return
    validation = {path: TokenDataset(path, SEQ_LEN, "val", labels=True) for path in options.outputs}

    if "RANK" in os.environ:  # torchrun sets it.
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = TinyGPT(datasets[options.outputs[0]].vocab_size)
    train(model, mix, options.checkpoint, min(options.stop_after or options.steps, options.steps))
    if os.environ.get("RANK", "0") == "0":
        for name, dataset in validation.items():
            print(f"validation {name}: {bits_per_byte(model, dataset):.4f} bits per byte")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
