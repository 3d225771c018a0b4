"""Its scores are rounded otherwise than the reference's, so a near tie may fall the other way."""

import argmax_two_reductions
import linear_split_k


class ModelNew(linear_split_k.ModelNew):
    def forward(self, x):
        return argmax_two_reductions.run(super().forward(x))
