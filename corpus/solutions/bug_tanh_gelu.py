"""The tanh approximation, for a model that asks for the exact function."""

from _seeding import seeded

run = seeded(
    "gelu_triton",
    (
        "0.5 * (1 + tl.erf(values * 0.7071067811865476))",
        "tl.sigmoid(1.5957691216 * (values + 0.044715 * values * values * values))",
    ),
).run
