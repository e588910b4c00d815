"""A T5 with an added layer under Lightning. Lightning starts this file once more for each rank.

python t5_ranks.py MODEL RANKS MEMORY SCRATCH
"""

import json
import sys
import time
from pathlib import Path

import lightning
import torch
from transformers import T5ForConditionalGeneration

from bench.support.machine import resident_bytes
from overspill.torch import from_pretrained
from overspill.torch.lightning import OffloadStrategy

ROW_TOKENS = 16


class Modified(lightning.LightningModule):
    def __init__(self, folder: str, memory: int, scratch: str) -> None:
        super().__init__()
        self.t5 = from_pretrained(
            folder, T5ForConditionalGeneration, dtype="float32", memory=memory, offload_dir=scratch
        )
        layers, width = self.t5.encoder.block[-1].layer, self.t5.config.d_model
        layers[-1] = torch.nn.Sequential(layers[-1], torch.nn.Linear(width, width))
        self.train()

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        self.started = time.monotonic()
        loss: torch.Tensor = self.t5(input_ids=ids, labels=ids.flip(1)).loss
        self.loss = loss.item()
        return loss

    def on_train_end(self) -> None:
        self.trainer.optimizers[0].close()  # applies the update, which would wait for another pass

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main(folder: str, ranks: int, memory: int, scratch: str) -> None:
    imports, start = resident_bytes("VmRSS"), time.monotonic()
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        strategy=OffloadStrategy(),
        accelerator="cpu",
        devices=ranks,
        max_steps=1,
        gradient_clip_val=1.0,
        barebones=True,
    )
    module = Modified(folder, memory, scratch)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randint(2, 99, (ranks, ROW_TOKENS))))
    figures = {
        "added": resident_bytes("VmHWM") - imports,
        "imports": imports,
        "start": module.started - start,
        "step": time.monotonic() - module.started,
        "loss": module.loss,
    }
    Path(scratch, f"rank-{trainer.global_rank}.json").write_text(json.dumps(figures))
    trainer.strategy.barrier()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
