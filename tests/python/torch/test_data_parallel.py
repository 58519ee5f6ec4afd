"""DistributedDataParallel in two processes, which are this file, over the loopback interface."""

import copy
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn

import pliant
import pliant.torch

LENGTHS = [(3, 5), (6, 2), (1, 4), (7, 7)]  # of each rank's batch, in each step


class Model(nn.Module):
    """Large enough for several buckets of gradients, with tied weights."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 400)
        self.mix, self.out = nn.Linear(400, 800), nn.Linear(400, 400)
        self.norm = nn.LayerNorm(400)

    def forward(self, ids):
        x = self.table(ids) / 20
        q, k = self.mix(x).chunk(2, -1)
        mixed = nn.functional.scaled_dot_product_attention(q[None], k[None], x[None])[0]
        logits = self.norm(x + self.out(mixed)) @ self.table.weight.T / 20
        return nn.functional.cross_entropy(logits, ids.roll(1))


def train(rank, meeting_place):
    dist.init_process_group("gloo", store=dist.FileStore(meeting_place, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    alone = Model()
    model = copy.deepcopy(alone)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = pliant.torch.jit(wrapped)
    optimizers = [torch.optim.SGD(x.parameters(), 0.1) for x in (model, alone)]
    compiles = []
    for step, lengths in enumerate(LENGTHS):
        batches = [torch.randint(50, (length,)) for length in lengths]
        if step == 3:
            with wrapped.no_sync():
                compiled(batches[rank]).backward()
        compiled(batches[rank]).backward()
        (sum(map(alone, batches)) / (1 if step == 3 else 2)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        compiles.append(pliant.stats()["compiles"])
    for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        assert (got - wanted).norm() <= 1e-5 * wanted.norm()
    assert compiles[0] == compiles[1] > 2 and pliant.stats()["fallback_ops"] == 0
    dist.destroy_process_group()


def test_two_ranks_give_the_weights_of_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PLIANT_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, rank, tmp_path / "store"], env=environment)
        for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2])
