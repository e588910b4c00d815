"""Decoding a batch, against the bound that the disk or the cores set, and against the forecast.

The disk's bound is a plain direct read of all that the budget cannot hold. The cores' bound is two
operations a parameter a token, at the best rate that PyTorch or we sustain on a large product.
"""

from harness import Bench, check_budget, verdict
from jobs import matrix_rate

bench = Bench(__doc__, shape="7B", memory="6GiB", prompts=8, tokens=200, share=0.9)
flags = bench.flags
job = {
    "input": bench.rows(flags.prompts, 1),
    "max_new_tokens": flags.tokens,
    "memory": flags.memory,
    "draft": "none",
}
runs = bench.interleave(
    forecast=lambda: bench.overspill("generate", bench.model, dry_run="true", **job),
    ours=lambda: bench.overspill("generate", bench.model, ignore_eos="true", **job),
    read=bench.disk_seconds,
    flops=lambda: matrix_rate(bench),
)
size = bench.weight_bytes
multiplied = bench.shape.multiplied
disk = flags.prompts * size / runs.read / max(2 * multiplied - runs.ours["memory_budget_bytes"], 1)
cores = runs.flops / (2 * multiplied)
rate = runs.ours["decode_tokens"] / runs.ours["decode_seconds"]
print(f"{rate:.2f} tokens/s; the disk allows {disk:.2f} and the cores {cores:.2f}")
verdict("speed against the lower bound", rate / min(disk, cores), at_least=flags.share)
miss = abs(runs.forecast["predicted_tokens_per_second"] / rate - 1)
verdict("the forecast's error", miss, at_most=0.25)
check_budget(runs.ours)
