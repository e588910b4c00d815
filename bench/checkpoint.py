"""Saving a checkpoint of state that lives on disk, against a plain direct copy."""

from harness import Bench, check_budget, verdict

bench = Bench(__doc__, shape="1B", memory="1GiB")


def save_after_one_step():
    job = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 1}
    run = bench.train(bench.model, data=bench.rows(2, 8), memory=bench.flags.memory, **job)
    return run | {"saved": sum(file.stat().st_size for file in bench.tuned.glob("checkpoint-*/*"))}


runs = bench.interleave(saving=save_after_one_step, copy=lambda: bench.disk_seconds(copy=True))
saved, seconds = runs.saving["saved"], runs.saving["last_checkpoint_seconds"]
copy_rate = bench.weight_bytes / runs.copy
print(f"plain copy: {copy_rate / 1e9:.2f} GB/s")
print(f"checkpoint: {saved / 1e9:.2f} GB in {seconds:.1f} s, {saved / seconds / 1e9:.2f} GB/s")
verdict("speed against the plain copy", saved / seconds / copy_rate, at_least=0.7)
check_budget(runs.saving)
