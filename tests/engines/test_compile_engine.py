import torch
from torch import nn
from torch.testing import assert_close

from burnish.engines import CompileEngine
from burnish.runtime.recipe import Baseline


@torch.no_grad()
def test_freezing_folds_the_weights_without_harming_the_model_until_a_refresh(device):
    class Model(nn.Linear):
        def forward(self, x):
            return x @ self.weight.exp()

    model, x, misses = Model(4, 4).to(device), torch.randn(2, 4, device=device), []
    engine = CompileEngine(model, Baseline(freezing=True))
    before = model(x)
    assert_close([engine((x,), (x,), {}, misses.append), model(x)], [before, before])
    model.weight.data += 1
    assert_close(engine((x,), (x,), {}, misses.append), before)
    engine.refresh()
    assert_close(engine((x,), (x,), {}, misses.append), model(x))
    assert not misses and not torch._inductor.config.freezing
