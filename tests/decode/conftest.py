import pytest
from language_models import small

import burnish

MAX_LENGTH, MAX_BATCH = 300, 3


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def decoding(request, private_home):
    """A model, and its decoder."""
    lm = small("llama", device=request.param, num_hidden_layers=1)
    return lm, burnish.optimize_decode(lm, MAX_LENGTH, max_batch=MAX_BATCH, budget=0, force=True)
