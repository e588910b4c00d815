"""A training run that tests stop, resume and compare."""

import models
import parity
import xxhash

ROWS = parity.mask_prompts(models.rows([9, 30, 4, 17, 25, 12, 6, 21, 14]))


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
        return [row | {"seconds": 0} for row in parity.read_log(self.output)]

    def weights(self):
        (file,) = self.output.glob("*.safetensors")
        return xxhash.xxh3_64_hexdigest(file.read_bytes())

    def bits(self):
        return self.log(), self.weights()

    def again(self, **flags):
        """Resumes a finished run as if its export had never been written."""
        parity.drop_export(self.output)
        return self(resume=True, **flags)

    def checkpoints(self):
        return sorted(path.name for path in self.output.glob("checkpoint-*"))
