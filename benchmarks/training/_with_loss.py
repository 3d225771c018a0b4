"""What the problems for `burnish bench --train` share. Given labels, a model's first result is its loss."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "models"))

from _from_config import Model as Model
from _from_config import images as images
from _from_config import tokens as tokens

CROSS_ENTROPY = "single_label_classification"  # left unsaid, it is written to the config in the first call


def labels(config, batch):
    return torch.randint(config.num_labels, (batch,))
