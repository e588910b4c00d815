"""A training run that tests stop, resume and compare."""

import models
import parity
import xxhash

ROWS = parity.mask_prompts(models.rows([9, 30, 4, 17, 25, 12, 6, 21, 14]))
# The model first learns which few tokens occur, and then learns these rows by heart. So the loss on
# the held-out rows falls, and then rises.
OVERFITTED = models.rows([12, 20, 9, 16, 14, 11], vocabulary=12)
HELD_OUT = models.rows([30, 24, 27], seed=1, vocabulary=12)
OVERFITTING = {"max_steps": 60, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
OVERFITTING |= {"per_device_train_batch_size": 2}


def folder_with_dropout():
    return models.folder("gpt2", **dict.fromkeys(models.GPT2_DROPOUTS, 0.1))


class Run:
    """One training command, with its output folder."""

    def __init__(self, overspill, scratch, name="out", folder=None, rows=ROWS, **flags):
        self.overspill, self.output = overspill, scratch / name
        self.arguments = ("train", folder or folder_with_dropout())
        self.flags = {
            "data": models.write_rows(scratch / f"{name}.jsonl", rows),
            "output_dir": self.output,
            "per_device_train_batch_size": 2,
            "learning_rate": 1e-3,
        } | flags

    def __call__(self, **flags):
        return self.overspill(*self.arguments, **self.flags | flags)

    def start(self, **flags):
        return self.overspill.start_paced(*self.arguments, **self.flags | flags)

    def log(self):
        return [row | parity.UNTIMED for row in parity.read_log(self.output)]

    def weights(self):
        (file,) = self.output.glob("*.safetensors")
        return xxhash.xxh3_64_hexdigest(file.read_bytes())

    def bits(self):
        return self.log(), self.weights()

    def again(self, **flags):
        """Resumes a finished run as if it had been killed during its last step."""
        parity.drop_export(self.output)
        return self(resume=True, **flags)

    def checkpoints(self):
        return sorted(path.name for path in self.output.glob("checkpoint-*"))
