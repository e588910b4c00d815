"""LoRA over streamed weights, against our own speed with ample memory.

With --tokens 0, a trial finds the step size whose disk time is half of its compute time.
"""

from harness import Bench, ample_memory, check_budget, show_training, verdict

TRIAL_TOKENS = 64

bench = Bench(__doc__, shape="7B", memory="1GiB", steps=4, tokens=0, rank=16)
tokens = bench.flags.tokens
if not tokens:
    trial = bench.train_steps(TRIAL_TOKENS, 3, memory=ample_memory(), lora_rank=bench.flags.rank)
    disk_seconds = 2 * bench.disk_seconds()  # the weights pass by forward, then backward
    tokens = max(8, round(TRIAL_TOKENS * 2 * disk_seconds / trial["step_seconds"]))
    print(f"{tokens} tokens a step, for {disk_seconds:.1f} s of reading")


def steps(memory):
    return bench.train_steps(tokens, bench.flags.steps, memory=memory, lora_rank=bench.flags.rank)


runs = bench.interleave(
    tight=lambda: steps(bench.flags.memory), ample=lambda: steps(ample_memory())
)
for name, run in vars(runs).items():
    show_training(name, tokens, run)
speed = runs.ample["step_seconds"] / runs.tight["step_seconds"]
verdict("speed against ample memory", speed, at_least=0.9)
check_budget(runs.tight)
