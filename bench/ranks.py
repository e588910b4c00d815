"""Jobs under mpirun: their memory, their share of the state, their speed and their traffic."""

from harness import MIB, ROW_TOKENS, Bench, show_training, verdict

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
ONE_HOST = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
STATE = ("trained weights", "master weights", "moments", "gradients")


class Ranks(Bench):
    ranks = 1

    def measure(self, *words):
        """`peak` is that of the largest rank, each under a GNU time of its own."""
        if self.ranks == 1:
            return super().measure(*words)
        peaks = self.folder / "peaks"
        peaks.write_text("")
        timer = ["time", "--format=%M", "--append", f"--output={peaks}"]
        run = super().measure(*MPIRUN, *ONE_HOST, "-n", self.ranks, *timer, *words)
        return run | {"peak": 1024 * max(map(int, peaks.read_text().split()))}

    def step(self, ranks, rows, length, steps=1, **flags):
        """`rows` are those of a step, over all ranks."""
        self.ranks = ranks
        flags |= {"per_device_train_batch_size": rows // ranks, "save_strategy": "no"}
        run = self.train(self.model, data=self.rows(rows * steps, length), max_steps=steps, **flags)
        return run | {"step_seconds": run["log"][-1]["seconds"]}


def start(bench):
    """A large model on four ranks in 512 MiB each."""
    flags = {"memory": "512MiB", "zero_stage": 3}
    run = bench.step(4, 4, 32, **flags)
    print(f"4 ranks: {run['wall']:.0f} s with the export, largest peak {run['peak'] / MIB:.0f} MiB")
    verdict("largest peak against the budget", run["peak"] / run["memory_budget_bytes"], at_most=1)
    bench.ranks = 1
    alone = bench.overspill("train", bench.model, "--dry-run", data=bench.rows(4, 32), **flags)
    whole = sum(alone["state"][name]["bytes"] for name in STATE)
    held = max(rank["spill_bytes"] for rank in run["by_rank"])
    planned = sum(run["state"][name]["bytes"] for name in STATE)
    verdict("a rank's state against a quarter of all", planned / (whole / 4), at_most=1.1)
    verdict("its spill files against the same", held / (whole / 4), at_most=1.1)


def speed(bench):
    """Two ranks of one thread against one of two."""
    rows, steps = 8, 2

    def job(ranks, **flags):
        return lambda: bench.step(ranks, rows, ROW_TOKENS, steps, threads=2 // ranks, **flags)

    runs = bench.interleave(stage2=job(2, zero_stage=2), alone=job(1), stage3=job(2, zero_stage=3))
    for name, run in vars(runs).items():
        show_training(name, rows * ROW_TOKENS, run)
    for name in ("stage2", "stage3"):
        ratio = runs.alone["step_seconds"] / vars(runs)[name]["step_seconds"]
        verdict(f"speed of {name}", ratio, at_least=0.9)


def traffic(bench):
    """Bytes sent a parameter, with ample memory and with the least, which has many chunks."""
    rows, length = 32, 64
    for stage, allowed in ((2, 4), (3, 6)):
        bench.ranks = 1
        flags = {"zero_stage": stage, "threads": 1}
        plan = {"data": bench.rows(rows, length), "per_device_train_batch_size": rows // 4}
        least = bench.overspill("train", bench.model, "--dry-run", ranks=4, **plan, **flags)
        for memory in ("3GiB", least["minimum_memory_bytes"]):
            run = bench.step(4, rows, length, memory=memory, **flags)
            name = f"stage {stage}, chunks on a rank: {rows // 4 * length // run['chunk_tokens']}"
            verdict(name, run["last_step_sent_bytes"] / run["parameters"], at_most=allowed)


def tensor_parallel(bench):
    """What each of four ranks reads and holds."""
    bench.ranks = 4
    job = {"input": bench.rows(1, 4), "max_new_tokens": 4, "tensor_parallel": "true"}
    run = bench.overspill("generate", bench.model, **job)
    share = bench.weight_bytes / 4
    most_read = max(rank["disk_read_bytes"] for rank in run["by_rank"])
    verdict("most read against a quarter of the weights", most_read / share, at_most=1.1)
    verdict("weights held against the same", run["state"]["weights"]["bytes"] / share, at_most=1.1)


JOBS = {job.__name__: job for job in (start, speed, traffic, tensor_parallel)}

if __name__ == "__main__":
    bench = Ranks(f"{__doc__} --job is one of: {', '.join(JOBS)}", "135M", job="speed")
    JOBS[bench.flags.job](bench)
