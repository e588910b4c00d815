"""Short runs of Trainer and of Lightning, which take the same steps on any number of ranks."""

import lightning
import models
import recipes
import torch
from offloading import load, weights_of

ROWS = models.rows([10] * 16)
BUDGET = {"memory": "8MiB", "threads": 1}


def rank_count():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def assert_moved_alike(ours, theirs, start):
    """Each tensor, against how far training moved it."""
    ours, theirs, start = (
        each if type(each) is dict else weights_of(each) for each in (ours, theirs, start)
    )
    assert any(not torch.equal(theirs[name], value) for name, value in start.items())
    for name, value in start.items():
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * (theirs[name] - value).norm(), name


def trainer_for(library, model, output, budget=None, **flags):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "weight_decay": 0.1}
    settings |= {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "adam_epsilon": 1e-5}
    args = library.TrainingArguments(
        output,
        use_cpu=True,
        disable_tqdm=True,
        per_device_train_batch_size=2 // rank_count(),
        **settings | flags,
    )
    return library.Trainer(model, args, recipes.pad, ROWS, ROWS[:4], **budget or {})


class Lit(lightning.LightningModule):
    def __init__(self, built):
        super().__init__()
        budget = BUDGET if built == "offloaded" else None
        self.model = None if built == "late" else load("llama", budget).train()

    def configure_model(self):
        if self.model is None:
            self.model = load("llama").train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, eps=1e-5, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(strategy, output, built, resume=None):
    """Returns the trainer, and the loss of a validation."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=rank_count(),
        strategy=strategy,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(output, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    rows = torch.utils.data.DataLoader(ROWS[:8], 2 // rank_count(), collate_fn=recipes.pad)
    trainer.fit(module := Lit(built), rows, ckpt_path=resume)
    return trainer, trainer.validate(module, rows, verbose=False)[0]["loss"]
