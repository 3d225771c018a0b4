"""ViT-B/16."""

from _from_config import Model as Model
from _from_config import images
from transformers import ViTConfig, ViTForImageClassification

CONFIG = ViTConfig(num_labels=1000)
BATCH = 64


def get_init_inputs():
    return [ViTForImageClassification, CONFIG, ["pixel_values"]]


def get_inputs():
    return [images(BATCH)]
