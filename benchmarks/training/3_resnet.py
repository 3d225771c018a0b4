"""ResNet-50, which has no dropout."""

from _with_loss import CROSS_ENTROPY, images, labels
from _with_loss import Model as Model
from transformers import ResNetConfig, ResNetForImageClassification

CONFIG = ResNetConfig(num_labels=1000, problem_type=CROSS_ENTROPY)
BATCH = 64


def get_init_inputs():
    return [ResNetForImageClassification, CONFIG, ["pixel_values", "labels"]]


def get_inputs():
    return [images(BATCH), labels(CONFIG, BATCH)]
