"""Planning does not walk a whole model for each of its parts."""

from handmade import CPU, call, spec

from burnish.core.plan import Plan
from burnish.pipeline.parts import as_region
from burnish.runtime.program import Program


class Counted(tuple):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()

    def __contains__(self, name):
        return name in iter(self)


def test_a_part_does_not_walk_all_of_the_models_weights():
    weights = Counted(f"w{layer}" for layer in range(5))
    steps = [call("mul.Tensor", f"x{layer}", f"w{layer}", to=f"x{layer + 1}") for layer in range(5)]
    specs = {f"{letter}{layer}": spec(2) for letter in "wx" for layer in range(6)}
    plan = Plan(("x0", *weights[:]), tuple(steps), ("x5",), specs, weights)
    assert [as_region(plan, [step]).reference.weights for step in steps] == [("w1",)] * 5
    assert weights.walks == 1


def test_a_step_does_not_walk_all_of_the_outputs():
    def walks(count):
        outputs = Counted(f"y{number}" for number in range(count))
        steps = tuple(call("neg.default", "x", to=name) for name in outputs)
        Program(Plan(("x",), steps, outputs, dict.fromkeys(("x", *outputs), spec(2))), CPU)
        return outputs.walks

    assert walks(20) == walks(2)
