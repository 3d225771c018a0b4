"""Training under torch.compile, DistributedDataParallel, peft and transformers' Trainer."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from language_models import small
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from trainable import Block, Reversal, assert_same_step, convnet

import burnish
from burnish import backend, runtime
from burnish.runtime.guards import GRADIENTS


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")
    torch.compiler.reset()
    yield lambda model, **options: torch.compile(model, backend="burnish", options={"force": True} | options)
    torch.compiler.reset()


def test_the_backend_optimises_a_graph_with_gradients_once_for_all_models_of_a_kind(compiled):
    x = torch.randn(4, 3, 8, 8)
    for model in (convnet(), convnet()):
        assert_same_step(compiled(model, on_miss="raise"), model, x)
    (report,) = backend.reports()
    assert report.winner == "burnish" and report.training.savings and not backend.fallbacks()


class Adversarial(Block):
    def forward(self, x):
        with torch.no_grad():
            scale = self.norm(x).abs().mean()
        return checkpoint(super().forward, Reversal.apply(x, 0.5), use_reentrant=False) * scale


@pytest.mark.filterwarnings("ignore::burnish.FallbackWarning")
@pytest.mark.parametrize("train", [True, False])
def test_the_backend_keeps_custom_functions_checkpoints_and_blocks_without_gradients(compiled, train):
    model, x = Adversarial(dropout=0.2), torch.randn(2, 8, 32, requires_grad=True)
    assert_same_step(compiled(model, train=train), model, x)
    assert backend.fallbacks() == ({} if train else {GRADIENTS: 1})
    assert all(report.winner == "burnish" and report.training.savings for report in backend.reports())


@pytest.mark.filterwarnings("ignore::burnish.FallbackWarning")
def test_the_backend_runs_in_eager_what_it_cannot_take(compiled):
    class Awkward(nn.Sequential):
        def forward(self, x):
            hidden = checkpoint(super().forward, x, use_reentrant=False) * 2
            torch._dynamo.graph_break()
            with torch.no_grad():
                scale = hidden.abs().mean()
            return hidden.relu_() * scale

    model = Awkward(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh())
    assert_same_step(compiled(model), model, torch.randn(4, 8))


def test_two_processes_average_their_gradients(tmp_path):
    script = Path(__file__).with_name("distributed.py")
    paths = os.pathsep.join(str(Path(__file__).parents[2] / folder) for folder in ("src", "tests"))
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, script, str(rank), tmp_path], env=settings) for rank in range(2)]
    try:
        assert [each.wait(timeout=600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first["optimised"], first["eager"])
    assert_close(first["loaded"], first["eager"])
    assert_close(first["optimised"], second["optimised"], rtol=0, atol=0)


def texts(rows=2):
    ids = torch.randint(3, 60, (rows, 12))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_lora_trains_its_adapters_alone(untuned):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small("llama"), adapters).train()
    model.gradient_checkpointing_enable()
    fast = untuned(model, kwargs=texts() | {"use_cache": False})
    assert fast.report.training.savings, fast.report.notes
    assert_same_step(fast, model, loss=lambda out: out.loss, **texts(), use_cache=False)
    assert all((weight.grad is not None) == ("lora" in name) for name, weight in model.named_parameters())


def test_the_trainer_reaches_the_same_weights(untuned, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model, rows = small("llama").requires_grad_(), texts(8)
    model.config.use_cache = False
    twin, data = copy.deepcopy(model), [{name: each[row] for name, each in rows.items()} for row in range(8)]
    example = texts() | {"num_items_in_batch": torch.tensor(44.0)}
    fast = untuned(model, kwargs=example, other_modes=True)
    losses = []
    for each in (fast, twin):
        settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(
            tmp_path, **settings, optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True
        )
        trainer = transformers.Trainer(each, arguments, train_dataset=data, eval_dataset=data)
        losses.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert_close(*losses, rtol=1e-5, atol=0)
    assert_close(model.state_dict(), twin.state_dict())
    assert not fast.fallbacks


@pytest.mark.filterwarnings("ignore::burnish.FallbackWarning")
def test_pytorch_wins_a_race_that_burnish_loses_and_still_trains(monkeypatch):
    monkeypatch.setattr(burnish.pipeline.race.Race, "speedup", None)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.GELU()), torch.randn(4, 8)
    fast = burnish.optimize(model, (x,), train=True, budget=0)
    assert {each.name: each.verdict.status for each in fast.report.contenders} == dict.fromkeys(
        ("eager", "torch.compile", "burnish"), "passed"
    )
    assert_same_step(fast, model, x)
