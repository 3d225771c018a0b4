import pytest
import torch

from burnish.judge.examination import Examination
from burnish.judge.outcome import values
from burnish.judge.subject import Subject


def started(device, seed=0):
    examples = [torch.rand(8, 32, device=device), torch.randn(32, 16, device=device)]
    x, weight = inputs = [example.clone() for example in examples]
    examination = Examination(Subject(lambda: x @ weight, inputs, frozenset({1})), seed)
    draws = examination.draws()
    next(draws)
    return examination, draws, inputs, examples


def grade(examination, result, name="it"):
    examination.grade(name, examination.expectation.form, values(result))
    return examination.verdict(name, needs_controls=False)


def test_values_like_the_example_are_new_and_can_be_graded(device):
    examination, draws, (x, weight), examples = started(device)
    list(draws)
    examination.fill_like_example(examples, 5)
    factors = x / examples[0]
    assert factors.min() >= 0.3 and factors.max() <= 1 and factors.std() > 0.05 and torch.equal(weight, examples[1])
    examination.expect("a timed call", 5)
    assert grade(examination, x @ weight).passed
    verdict = grade(examination, examples[0] @ weight)
    assert verdict.reason.startswith("On a timed call, ") and verdict.seed == 5


def test_stale_weights_pass_once_the_examples_are_back(device):
    examination, draws, (x, _), examples = started(device)
    next(draws)
    assert grade(examination, x @ examples[1]).status == "rejected"
    examination.with_example_weights(examples)
    assert grade(examination, x @ examples[1], "again").passed and x.min() < 0


def test_the_seed_decides_the_draws(device):
    def drawn(seed):
        torch.manual_seed(0)
        _, draws, (x, _), _ = started(device, seed)
        return torch.stack([x.nan_to_num() for _ in draws])

    last = drawn(2**32 - 1)
    assert torch.equal(last, drawn(2**32 - 1)) and (last != drawn(2**31 - 1)).flatten(1).any(1).all()


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("shaped", [torch.triu, torch.tril, lambda x: x.maximum(x.mT)])
def test_triangles_and_symmetry_are_kept_on_request(shaped, is_kept, device):
    example = shaped(torch.rand(2, 9, 9, device=device))
    x, other = example.clone(), torch.rand(9, 9, device=device)
    examination = Examination(Subject(lambda: x @ other, [x, other], keeps_triangles=is_kept), 0)
    drawn = torch.stack([x.nan_to_num() for _ in examination.draws()])
    assert torch.equal(shaped(drawn), drawn) == is_kept and drawn.min() < 0
    examination.fill_like_example([example, other.clone()], 1)
    assert torch.equal(shaped(x), x) or not is_kept
