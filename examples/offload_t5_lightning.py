"""Trains a T5 with an added layer under Lightning, on four ranks with 512 MiB each.

python offload_t5_lightning.py MODEL OUTPUT
"""

import sys

import lightning
import torch
from transformers import AutoModelForSeq2SeqLM

from overspill.torch import from_pretrained
from overspill.torch.lightning import OffloadStrategy


class Adapted(torch.nn.Module):
    """A layer, and a bottleneck that learns to correct it."""

    def __init__(self, layer, width):
        super().__init__()
        self.layer = layer
        self.down, self.up = torch.nn.Linear(width, 32), torch.nn.Linear(32, width)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, states):
        states = self.layer(states)
        return states + self.up(self.down(states).relu())


class Reverser(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.t5 = from_pretrained(name, AutoModelForSeq2SeqLM, dtype="float32", memory="512MiB")
        layers = self.t5.encoder.block[-1].layer
        layers[-1] = Adapted(layers[-1], self.t5.config.d_model)
        self.train()

    def training_step(self, ids):
        loss = self.t5(input_ids=ids, labels=ids.flip(1)).loss
        self.print(f"loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)  # becomes an OffloadAdamW


lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy=OffloadStrategy(),
    devices=4,
    max_epochs=1,
    gradient_clip_val=1.0,
    default_root_dir=sys.argv[2],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Reverser(sys.argv[1]), torch.utils.data.DataLoader(torch.randint(2, 99, (24, 16)), 2))
