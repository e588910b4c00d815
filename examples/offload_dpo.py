"""TRL's DPO, with the policy, its reference and the optimizer's state in 512 MiB together.

python offload_dpo.py MODEL OUTPUT
"""

import sys

import torch
import trl
from datasets import Dataset

from overspill.torch.trainer import OffloadMixin


class DPOTrainer(OffloadMixin, trl.DPOTrainer):
    pass


pairs = Dataset.from_list(
    [{"prompt": f"{i} + 1 =", "chosen": f" {i + 1}", "rejected": f" {i}"} for i in range(16)]
)
args = trl.DPOConfig(
    sys.argv[2],
    num_train_epochs=1,
    learning_rate=1e-5,
    bf16=False,
    use_cpu=not torch.cuda.is_available(),
)
trainer = DPOTrainer(sys.argv[1], args=args, train_dataset=pairs, memory="512MiB")
trainer.train()
trainer.save_model()
