"""Launches of every kind, in both languages."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from compiling import compiled, moved
from handmade import cpp, spec
from torch import nn
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget

from burnish import export
from burnish.core.device import H100
from burnish.core.plan import Launch, Plan
from burnish.runtime import gpu, triton_worker
from burnish.runtime.recipe import Graph


def layer(x, weight):
    return (x @ weight).softmax(1).sum(0)


@pytest.fixture(scope="module")
def given():
    return torch.randn(32, 32), torch.randn(32, 32)


@pytest.fixture(scope="module")
def fast(optimized, given):
    return optimized(layer, *given)


@pytest.fixture(scope="module")
def for_h100(fast, given):
    """Its tensors lie on the CPU."""
    plan = moved(compiled(layer, given, "interpreter"), "cpu")
    return replace(fast._recipe, device=H100, graphs={"": Graph(plan)})


def test_writes_start_as_zeros_or_as_a_copy(fast, given, exported):
    kernel = cpp("run", "for (int i = 0; i < 1024; ++i) b[i] += a[i], c[i % 32] += sizes[0] * b[i]")
    launch = Launch(kernel, ("x", "w"), ("sum", "out"), (3,), zeroed=("out",), resumed=(("sum", "x"),))
    specs = dict.fromkeys(("x", "w", "sum"), spec(32, 32)) | {"out": spec(32)}
    module = exported(fast, replace(fast._recipe, graphs={"": Graph(Plan(("x", "w"), (launch,), ("out",), specs))}))
    before = given[0].clone()
    for _ in range(2):
        assert_close(module.Model()(*given), 3 * (before + given[1]).sum(0), rtol=1e-4, atol=1e-4)
    assert torch.equal(given[0], before)


def test_a_missing_compiler_is_named(fast, given, exported, monkeypatch):
    module = exported(fast, replace(fast._recipe, device=replace(fast._recipe.device, arch="")))  # new operators
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(module.Unfit, match="CXX"):
        module.Model()(*given)


def test_triton_kernels_run_in_the_interpreter_without_burnish(fast, for_h100, given, tmp_path, without_burnish):
    (tmp_path / "fast.py").write_text(export.module(export.Subject(for_h100, fast.report)))
    torch.save((given, layer(*given)), tmp_path / "data")
    script = """
        import torch, fast
        import triton.language as tl
        from triton.language.extra import libdevice
        libdevice.exp = libdevice.fast_expf = lambda x: tl.exp(x)  # the interpreter has none
        given, expected = torch.load("data")
        for model in (fast.Model(), torch.compile(fast.Model(), fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(model(*given), expected)
    """
    without_burnish(script, TRITON_INTERPRET="1", CXX="no-such-compiler")


def test_a_card_is_given_the_code_that_was_judged(fast, for_h100, given, exported, monkeypatch, tmp_path):
    """The driver is a stand-in, which keeps what it is asked to load and to launch."""
    loaded, launched = [], []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: lambda *arguments: launched.append((arguments[:3], arguments[9:])),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": H100.local_bytes},
            load_binary=lambda name, code, *_: loaded.append(code) or (1, 1, 0, 0, 1024),
        ),
    )
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    model = exported(fast, for_h100).Model()
    with pytest.raises(ValueError, match="for sm_90, and this card is sm_80"):
        model(*given)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    model(*given)
    plan = for_h100.graphs[""].plan
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    assert loaded == [triton_worker.compile_job(gpu.job_for(each, plan, H100)).kernel for each in launches]
    assert [(grid, len(rest)) for grid, rest in launched] == [((x.grid, 1, 1), len(x.tensors)) for x in launches]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [None, "rows=1..512"])
def test_on_a_card(optimized, exported, dynamic):
    """Without ranges, the deep matmul fetches its operands by tensor descriptors where the card has those."""
    model = nn.Sequential(nn.Linear(4096, 2048), nn.GELU(), nn.LayerNorm(2048)).cuda().eval()
    x = torch.randn(512, 4096, device="cuda")
    fast = optimized(model, x, device="cuda", dynamic=dynamic)
    mine = exported(fast).Model({name: weight.cpu() for name, weight in model.state_dict().items()})
    program = torch.export.export(mine, (x,)).module()
    for each in (mine, program, *(torch.compile(mine, fullgraph=True, mode=m) for m in (None, "reduce-overhead"))):
        for _ in range(3):
            assert_close(each(x), model(x), rtol=1e-4, atol=1e-4)
    for rows in (1, 37) if dynamic else ():
        assert_close(mine(x[:rows]), model(x[:rows]), rtol=1e-4, atol=1e-4)
