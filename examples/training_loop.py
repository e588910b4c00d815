"""Your own loop, with a DeepSpeed configuration and samples: training_loop.py MODEL OUTPUT_DIR"""

import sys
from pathlib import Path

import overspill

model, output_dir = sys.argv[1], Path(sys.argv[2])
config = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
}
batch = [{"text": "The tank is full, so the rest spills."}, {"text": "What spills is read back."}]

with overspill.initialize(model, config, memory="256MiB", learning_rate=2e-4) as engine:
    if (output_dir / "latest").exists():
        engine.load_checkpoint(output_dir, "latest")
    for _ in range(3):
        engine.train()
        loss = engine.train_batch(batch)
        engine.eval()  # generation gets the whole budget
        (sample,) = engine.generate("The tank is", max_new_tokens=8)
        print(f"step {engine.global_steps}, loss {loss:.3f}: {sample['generated_text']!r}")
    engine.save_checkpoint(output_dir, "latest")
    engine.free_optimizer_and_scheduler()
    engine.save_pretrained(output_dir)
