"""T5-base: the encoder, the decoder on a given target, and the head."""

from _from_config import Model as Model
from _from_config import tokens
from transformers import T5Config, T5ForConditionalGeneration

CONFIG = T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
BATCH = 8
SOURCE_LENGTH = 512
TARGET_LENGTH = 128


def get_init_inputs():
    return [T5ForConditionalGeneration, CONFIG, ["input_ids", "decoder_input_ids"]]


def get_inputs():
    return [tokens(CONFIG, BATCH, SOURCE_LENGTH), tokens(CONFIG, BATCH, TARGET_LENGTH)]
