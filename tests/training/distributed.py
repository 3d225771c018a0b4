"""One of two ranks: `distributed.py RANK FOLDER`. They meet through a file, and talk on loopback."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from trainable import convnet

import burnish
from burnish import runtime


def trained(model, batches):
    torch.manual_seed(3)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(parallel.parameters(), 0.1)
    for first, second in batches:
        with parallel.no_sync():
            parallel(first).square().mean().backward()
        parallel(second).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    runtime.missing_toolchain = lambda device: "There is no compiler."
    distributed.init_process_group("gloo", f"file://{folder / 'meeting'}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = convnet()
    twin, other = copy.deepcopy(model), copy.deepcopy(model)
    torch.manual_seed(1 + rank)
    batches = torch.randn(3, 2, 4, 3, 8, 8)
    with pytest.raises(burnish.BurnishError, match="then wrap the result"):
        burnish.optimize(torch.nn.parallel.DistributedDataParallel(convnet()), (batches[0, 0],), train=True)
    fast = burnish.optimize(model, (batches[0, 0],), train=True, force=True, on_miss="raise")
    assert fast.report.winner == "burnish"
    fast.save(folder / f"bundle {rank}")
    models = {"optimised": fast, "eager": twin, "loaded": burnish.load(folder / f"bundle {rank}", other)}
    torch.save({name: trained(each, batches) for name, each in models.items()}, folder / f"{rank}.pt")
    distributed.destroy_process_group()
