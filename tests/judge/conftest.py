import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Thousands of small operators crawl when OpenMP's threads wait for cores that other tests are using."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
