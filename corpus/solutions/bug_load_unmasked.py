"""The last tile of x runs into the next row. Zeros in the other factor hide that, unless it meets a NaN."""

from _seeding import seeded

ModelNew = seeded("linear_triton", ("(row < rows) & (k[None, :] < features)", "row < rows")).ModelNew
