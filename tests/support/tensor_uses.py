"""What scripts do to a weight of 200 by 160."""

import torch
import torch.nn.functional as F
from torch import nn

IDS = torch.tensor([[5, 199, 0], [5, 7, 42]])
READS = {
    "slices": lambda w: w[3:150:7, 5:9] + w.t()[:4, :21].T,
    "column": lambda w: w[:, 3] * 2,
    "rows": lambda w: w[IDS] + w[-IDS] + F.embedding(IDS, w) + w.index_select(0, IDS[0]),
    "one row": lambda w: F.embedding(IDS[:1, :1], w),
    "mask": lambda w: w[w > 1],
    "reshaped": lambda w: w.t().reshape(-1)[::3] + 0,
    "split": lambda w: torch.stack(w.chunk(4)).sum(1) + torch.cat(w.split(50), 1)[:4, :160],
    "casts": lambda w: w.bfloat16()[7:].half().float().t() * 1,
    "bits": lambda w: w.view(torch.int16)[3, 1:] + w.half().view(torch.int16)[0, 0],
    "products": lambda w: (w @ w[:9].t()).sum(0) + (w[:9, :1].expand(9, 200) @ w)[:, 0],
    "addmm": lambda w: torch.addmm(w[0, :7], w, w[:7].t()),
    "bmm": lambda w: torch.bmm(w.view(10, 20, 160), w.view(10, 160, 20)),
    "elementwise": lambda w: torch.where(w > 0, w * w[0], torch.tensor(2.0)).exp(),
    "reductions": lambda w: torch.stack([w.max(), w.min(), w.abs().sum(), w.norm(), w.norm(1)]),
    "equal": lambda w: torch.tensor([w.equal(w.clone()), w.equal(-w), w.isnan().any()]),
    "factories": lambda w: torch.zeros_like(w) + torch.ones_like(w) + w.new_full((160,), 2),
    "lists": lambda w: torch.stack(torch._foreach_norm([w, w[3]])),
    "norms": lambda w: F.layer_norm(w[:9], [160], w[0], bias=w[1]) * w[2] + F.linear(w[0], w)[:160],
    "order of operands": lambda w: (w.new_ones(160, 200) + w.t()).view(-1) + 0,
    "numbers": lambda w: torch.tensor([w[0, 1], w.int()[2, 3]]),
    "in place view": lambda w: w.detach().t_().unsqueeze_(0) + 0,
}


def write_by_data(w):
    w.data += 1
    w.data = w.data.t().contiguous()


WRITES = [
    lambda w: w.data.copy_(torch.arange(160)),
    lambda w: w.mul_(3).add_(w[0].clone(), alpha=2),
    lambda w: w[:, 5:9].fill_(7),
    lambda w: w.t()[3:90].copy_(w[:, 50:137].t().clone()),
    lambda w: w.__setitem__(IDS[1], -w[:3]),
    lambda w: w[10:20].zero_(),
    lambda w: torch.add(w, 1, out=w),
    lambda w: torch._foreach_mul_([w, w[0]], 0.5),
    lambda w: torch._foreach_add_([w], [torch.arange(200, device=w.device)[:, None]]),
    lambda w: torch.mm(w.clone(), torch.eye(160, device=w.device).roll(1, 0), out=w),
    lambda w: w.__setitem__(IDS[0], torch.tensor(4.0)),
    lambda w: w.zero_(),
    nn.init.uniform_,
    write_by_data,
]
