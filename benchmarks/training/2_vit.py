"""ViT-B/16."""

from _with_loss import CROSS_ENTROPY, images, labels
from _with_loss import Model as Model
from transformers import ViTConfig, ViTForImageClassification

# No dropout: a bare torch.compile draws other random numbers, so it would be judged wrong and drop out as a baseline.
CONFIG = ViTConfig(
    num_labels=1000, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, problem_type=CROSS_ENTROPY
)
BATCH = 64


def get_init_inputs():
    return [ViTForImageClassification, CONFIG, ["pixel_values", "labels"]]


def get_inputs():
    return [images(BATCH, CONFIG.image_size), labels(CONFIG, BATCH)]
