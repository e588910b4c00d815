"""Trains a model of our own making, with 50 MB of optimizer state in 16 MiB, and resumes it.

python offload_adamw.py CHECKPOINT
"""

import sys

import torch

from overspill.torch import OffloadAdamW, load_mapped

torch.manual_seed(0)
inputs = torch.randn(8, 1024)
targets = inputs.roll(1, dims=1).tanh()


def build():
    layers = torch.nn.Linear(1024, 3072), torch.nn.GELU(), torch.nn.Linear(3072, 1024)
    model = torch.nn.Sequential(*layers)
    return model, OffloadAdamW(model.parameters(), lr=1e-4, memory="16MiB")


def train(model, optimizer):
    for _ in range(3):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


model, optimizer = build()
train(model, optimizer)
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, sys.argv[1])
optimizer.close()

model, optimizer = build()
checkpoint = load_mapped(sys.argv[1])
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
train(model, optimizer)
optimizer.close()
