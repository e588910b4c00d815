"""Decoding from a streamed pytorch_model.bin, against the same weights in safetensors."""

import shutil
from collections import ChainMap

import safetensors.torch
import shapes
import torch
from harness import Bench, verdict

bench = Bench(__doc__, shape="1B", memory="256MiB", steps=8)
pickled = bench.folder / "pickled"
pickled.mkdir()
shutil.copy(bench.model / "config.json", pickled)
parts = [safetensors.torch.load_file(path) for path in bench.weights]
torch.save(dict(ChainMap(*parts)), pickled / "pytorch_model.bin")
del parts
shapes.drop_from_page_cache(pickled / "pytorch_model.bin", *bench.weights)

runs = bench.interleave(
    safetensors=lambda: bench.decode_step(bench.model, 1, bench.flags.steps, bench.flags.memory),
    bin=lambda: bench.decode_step(pickled, 1, bench.flags.steps, bench.flags.memory),
)
for name, step in vars(runs).items():
    print(f"{name}: {step['seconds']:.3f} s a step")
speed = runs.safetensors["seconds"] / runs.bin["seconds"]
verdict("speed against safetensors", speed, at_least=0.95)
