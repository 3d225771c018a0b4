import pytest
import torch

from burnish.judge import bands as module
from burnish.judge.bands import Bands


def overrun(tensor, first, count):
    """Elements as a kernel would address them, whatever the storage's size."""
    address = tensor.data_ptr() + first * tensor.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, count * tensor.itemsize)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)


FACTORIES = {
    "empty": (lambda x: torch.empty(4, 33, device=x.device), torch.nan),
    "empty_like": (torch.empty_like, torch.nan),
    "new_empty_strided": (lambda x: x.new_empty_strided((4, 33), (1, 4)), torch.nan),
    "zeros": (lambda x: torch.zeros(4, 33, device=x.device), 0),
    "new_ones": (lambda x: x.new_ones(4, 33), 1),
    "full_like": (lambda x: torch.full_like(x, 3), 3),
    "contiguous": (lambda x: x.contiguous(), 2),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_what_a_factory_makes_lies_between_bands(device, name):
    x, (factory, value) = torch.full((33, 4), 2.0, device=device).t(), FACTORIES[name]
    with Bands() as bands:
        made = factory(x)
    assert (made.stride(), made.storage_offset()) == (factory(x).stride(), 0)
    torch.testing.assert_close(made, torch.full((4, 33), float(value), device=device), equal_nan=True)
    made.zero_()
    assert overrun(made, 132, 5).isnan().all() and overrun(made, -5, 5).isnan().all() and bands.trespass() is None
    overrun(made, 132, 5).zero_()
    assert bands.trespass() == "wrote 20 bytes past the end of a float32[4, 33] tensor"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8], ids=str)
def test_a_copy_from_one_band_to_another_shows(device, dtype):
    bands = Bands()
    source, target = (bands.allocate((7,), (1,), dtype, device) for _ in range(2))
    assert not dtype.is_floating_point or overrun(source, 7, 2).isnan().all()
    overrun(target, -2, 2).copy_(overrun(source, -2, 2))
    assert bands.trespass().startswith(f"wrote {2 * dtype.itemsize} bytes before the start")


def test_a_trespass_is_remembered_after_its_tensor_has_gone(device, monkeypatch):
    monkeypatch.setattr(module, "_MOST_BYTES", 0)
    with Bands() as bands:
        overrun(torch.empty(3, device=device), 3, 1).zero_()
        for _ in range(5):
            torch.empty(3, device=device)
    assert len(bands._guarded) == 1 and "4 bytes past the end" in bands.trespass()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_honest_code_notices_nothing(device):
    x = torch.randn(5, 8, device=device)
    layer = torch.nn.LSTM(8, 4).to(device)

    def work():
        torch.manual_seed(1)
        grown = torch.ones(2, device=device).resize_(9)[:2]
        out = torch.add(x, torch.rand_like(x), out=torch.empty(1, device=device))
        return grown, out, layer(x)[0], torch.zeros(0, 3), x.to_sparse().clone().to_dense(), x.double().cumsum(0)

    with torch.no_grad():
        expected = work()
        with Bands() as bands:
            torch.testing.assert_close(work(), expected)
    assert bands.trespass() is None
