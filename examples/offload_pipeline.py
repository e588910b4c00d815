"""A transformers pipeline whose model may be far larger than its 512 MiB.

python offload_pipeline.py MODEL PROMPT
"""

import sys

from transformers import pipeline

import overspill.torch as deepspeed

with deepspeed.zero.Init(memory="512MiB"):  # the weights stay in their files
    pipe = pipeline("text-generation", sys.argv[1])
pipe.model = deepspeed.init_inference(pipe.model, replace_with_kernel_inject=True)

print(pipe(sys.argv[2], max_new_tokens=20, do_sample=False)[0]["generated_text"])
