import gc
import os

import psutil
import pytest
import torch
from served import Served, serving

from burnish.judge.fault import Fault
from burnish.judge.memory import Layout
from burnish.judge.shared import Shared


def layouts(device):
    return [
        Layout((4, 33), (1, 4), torch.float32, device),
        Layout((5,), (1,), torch.bfloat16, device, offset=1),
        Layout((0, 3), (3, 1), torch.float32, device),
        Layout((), (), torch.float64, "cpu"),
        Layout((3, 7), (0, 1), torch.int8, device),
    ]


def write_beside(tensor, distance):
    """One byte, at so many bytes from the start of its storage."""
    address = tensor.untyped_storage().data_ptr() + distance
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, 1)
    torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).zero_()


def test_tensors_lie_as_asked_each_in_a_storage_of_its_own(device):
    shared = Shared(wanted := layouts(device))
    for tensor, layout in zip(shared.tensors, wanted, strict=True):
        assert (tensor.shape, tensor.stride(), tensor.dtype) == (layout.shape, layout.strides, layout.dtype)
        assert tensor.device.type == layout.device and tensor.untyped_storage().nbytes() == layout.nbytes
        assert tensor.data_ptr() % 512 == layout.offset * tensor.itemsize
        assert (tensor.isnan() if tensor.is_floating_point() else tensor == -1).all()
    assert Shared([]).tensors == [] and Shared([]).trespass() is None


def test_a_write_outside_is_found_once_and_one_inside_never(device):
    shared = Shared(layouts(device))
    for tensor in shared.tensors[:-1]:
        tensor.zero_()
    assert shared.trespass() is None
    for index, distance in ((0, -1), (0, 4 * 132), (1, 12), (3, 8), (4, 7), (4, 10_000)):
        write_beside(shared.tensors[index], distance)
        assert [shared.trespass(), shared.trespass()] == [index, None]


def test_a_mapping_lasts_as_long_as_its_tensors_and_no_longer(device):
    Shared(layouts(device))  # whatever the first use opens for good
    gc.disable()
    try:
        descriptors = psutil.Process().num_fds()
        shared = Shared([Layout((3,), (1,), torch.float32, device)] * 1000)
        shared.tensors[999].fill_(7)
        moved = shared.remapped()[999][1:]
        assert moved.data_ptr() != shared.tensors[999][1:].data_ptr()
        del shared
        assert moved.tolist() == [7, 7]
        del moved
        assert psutil.Process().num_fds() <= descriptors
    finally:
        gc.enable()


def test_a_worker_sees_the_same_memory_and_cannot_shrink_it(device, isolation):
    shared = Shared(layouts(device)[:4])
    for tensor in shared.tensors:
        tensor.fill_(1.5)
    assert shared.trespass() is None
    with serving(device) as (worker, _):
        worker.ask(Served.double, shared, seconds=60)
        assert all((tensor == 3).all() for tensor in shared.tensors)
        if hasattr(os, "memfd_create"):
            shrink = "import os, torch; os.ftruncate(args[0]._blocks[torch.device('cpu')]._descriptor.number, 0)"
            with pytest.raises(Fault, match="PermissionError"):
                worker.ask(Served.run, shrink, shared, seconds=60)
    assert all((tensor == 3).all() for tensor in shared.tensors)


def test_a_file_serves_where_there_is_no_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    shared = Shared(layouts("cpu"))
    shared.tensors[0].fill_(2)
    assert shared.remapped()[0].sum() == 264


def test_too_much_is_a_memory_error(device):
    with pytest.raises(MemoryError):
        Shared([Layout((1 << 48,), (1,), torch.float32, device)])


@pytest.mark.gpu
def test_a_block_may_be_vast_and_take_what_pytorch_has_cached():
    torch.cuda.empty_cache()
    if (free := torch.cuda.mem_get_info()[0]) < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    vast = Layout((free // 5 * 3,), (1,), torch.uint8, "cuda")
    vast.allocate()
    for _ in range(2):  # the second fits only if the first was freed
        shared = Shared([vast])
        shared.tensors[0][-1] = 5
        assert shared.remapped()[0][-2:].tolist() == [255, 5] and shared.trespass() is None
        del shared
