import gc

import torch

from burnish.core.device import Device
from burnish.judge import peak_bytes


def test_older_garbage_is_not_taken_off_a_peak(device):
    def litter():
        cycle = [torch.ones(1 << 20, device=device)]
        cycle.append(cycle)

    def work():
        _enough_to_start_a_collection = [[] for _ in range(100 * gc.get_threshold()[0])]
        torch.ones(1 << 18, device=device)

    gc.collect()
    assert peak_bytes(litter, Device.of(device)) >= 4 << 20
    gc.disable()
    try:
        litter()
    finally:
        gc.enable()
    assert peak_bytes(work, Device.of(device)) >= 1 << 20
