"""Each family's step through the compiler's defaults, with no search."""

import pytest
import torch
from compiling import TARGETS, assert_like_eager, device_of, left_to_pytorch, moved
from language_models import FAMILIES, one_step, padded, small

from burnish import runtime
from burnish.compiler import Compiler, arranged, assemble, partition
from burnish.core.device import H100
from burnish.core.plan import Launch
from burnish.core.precision import Precision
from burnish.core.problem import Problem, Region
from burnish.judge import check_callables
from burnish.runtime import early


def with_defaults(plan, target):
    device = device_of(target)
    plan = arranged(moved(plan, str(H100)) if target == "interpreter" else plan, device, frozen=True)
    parts = partition(plan, device, frozen=True)
    problems = [Problem(part.reference, device, True, Precision()) for part in parts if isinstance(part, Region)]
    return assemble(plan, parts, {each.reference.key: Compiler().propose(each)[0].plan for each in problems})


def launches(plan):
    return sum(isinstance(step, Launch) for step in runtime.hoist(plan)[1].steps)


def assert_right(lm, target, rows=1, change=lambda plan: plan, kv_cache=None):
    stepper, plan, arguments, weights = one_step(lm, rows, kv_cache=kv_cache)
    plan = change(with_defaults(plan, target))
    ours = [each.clone() for each in arguments]
    run = runtime.Executable(moved(plan, "cpu") if target == "interpreter" else plan, device_of(target), weights)

    def with_its_cache(tokens, slot, starts, *cache):
        cache = [each.clone() for each in cache]
        return stepper(tokens, slot, starts, cache), *cache

    assert_like_eager([*run(*ours), *ours[3:]], with_its_cache, arguments)
    return plan


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_cache_are_eagers(family, target):
    lm = small(family, device="cuda" if target == "cuda" else "cpu", num_hidden_layers=1)
    plan = assert_right(lm, target)
    assert set(left_to_pytorch(plan)) <= {"aten.copy_.default", "aten.topk.default"}


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_of_a_text_is_within_the_error_budget(family, target):
    """Against the model on the whole text at once, with no cache. The text outgrows a sliding window."""
    lm = small(family, device="cuda" if target == "cuda" else "cpu", num_hidden_layers=1)
    _, plan, (_, slot, starts, *cache), weights = one_step(lm)
    run = runtime.Executable(with_defaults(plan, target), device_of(target), weights)

    def step_by_step(text):
        return torch.stack([run(text[:, [at]], slot.fill_(at), starts, *cache)[0] for at in range(text.shape[1])], 1)

    text = padded(130, device=lm.device)["input_ids"]
    verdicts = check_callables(lambda text: lm(text, use_cache=False).logits, {"ours": step_by_step}, [text])
    assert verdicts["ours"].passed, verdicts["ours"].reason


@pytest.mark.parametrize("target", TARGETS)
def test_padded_rows_in_sixteen_bits(target):
    assert_right(small("qwen2", torch.bfloat16, "cuda" if target == "cuda" else "cpu"), target, rows=3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_that_start_early_give_the_same(family):
    if device_of("cuda").capability < early.FIRST_CAPABILITY:
        pytest.skip("this card starts no kernel early")
    assert_right(small(family, torch.bfloat16, "cuda"), "cuda", change=early.started_early)


@pytest.mark.parametrize(("family", "count"), [("llama", 6), ("qwen2", 6), ("gemma", 6), ("phi3", 6), ("phi", 5)])
def test_a_layer_takes_few_launches_on_a_gpu(family, count):
    """Two are attention's, and the others each read matrices."""
    plans = [one_step(small(family, torch.bfloat16, num_hidden_layers=layers))[1] for layers in (2, 3)]
    fewer, more = (launches(with_defaults(plan, "interpreter")) for plan in plans)
    assert more - fewer == count


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral"])
def test_it_builds_for_a_card_and_can_start_early(family, rows):
    plan = with_defaults(one_step(small(family, torch.bfloat16, num_hidden_layers=1), rows)[1], "interpreter")
    used = runtime.resources(early.started_early(plan), H100)
    assert {"gdc_wait" in kernel.source for kernel in used if "tl.sum" in kernel.source} == {True}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_empty_part_of_the_cache_is_not_read(family, target):
    lm = small(family, device="cuda" if target == "cuda" else "cpu", num_hidden_layers=1)
    _, plan, arguments, weights = one_step(lm, slot=200)
    plan = with_defaults(plan, target)
    for each in arguments[3:]:
        each[:, :, 256:] = torch.nan
    run = runtime.Executable(moved(plan, "cpu") if target == "interpreter" else plan, device_of(target), weights)
    assert run(*arguments)[0].isfinite().all()


def test_only_the_experts_that_are_routed_to_are_read():
    """A gather that stayed apart would store a copy of each."""
    lm = small("mixtral", torch.bfloat16, num_hidden_layers=1)
    plan = runtime.hoist(with_defaults(one_step(lm, capacity=64, slot=9)[1], "interpreter"))[1]
    made = [plan.specs[name] for step in plan.steps if isinstance(step, Launch) for name in step.writes]
    assert max(torch.Size(spec.shape).numel() for spec in made) < lm.config.hidden_size * lm.config.intermediate_size
    assert set(left_to_pytorch(plan)) == {"aten.copy_.default", "aten.topk.default"}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kv_cache", ["int8", "int4"])
def test_a_coded_cache_is_never_stored_at_full_size(kv_cache, target):
    lm = small("llama", device="cuda" if target == "cuda" else "cpu", num_hidden_layers=1)
    plan = runtime.hoist(assert_right(lm, target, kv_cache=kv_cache))[1]
    made = [plan.specs[name] for step in plan.steps if isinstance(step, Launch) for name in step.writes]
    assert max(torch.Size(spec.shape).numel() for spec in made if spec.dtype != torch.uint8) < 2 * 640 * 32
    assert set(left_to_pytorch(plan)) == {"aten.copy_.default"}
    assert not any("scatter(operand" in kernel.source for kernel in plan.kernels)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("heads", [{"head_dim": 80, "num_key_value_heads": 4}, {"head_dim": 64}], ids=["odd", "even"])
def test_a_coded_cache_for_padded_rows(heads, target):
    lm = small("llama", device="cuda" if target == "cuda" else "cpu", num_hidden_layers=1, **heads)
    assert_right(lm, target, rows=2, kv_cache="int4")
