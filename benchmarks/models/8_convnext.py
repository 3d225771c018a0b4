"""ConvNeXt-T. Its blocks start scaled by 1e-6, which would hide them from the check, so here it is 0.5."""

from _from_config import Model as Model
from _from_config import images
from transformers import ConvNextConfig, ConvNextForImageClassification

CONFIG = ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
BATCH = 64


def get_init_inputs():
    return [ConvNextForImageClassification, CONFIG, ["pixel_values"]]


def get_inputs():
    return [images(BATCH)]
