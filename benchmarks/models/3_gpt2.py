"""GPT-2, with its head."""

from _from_config import Model as Model
from _from_config import tokens
from transformers import GPT2Config, GPT2LMHeadModel

CONFIG = GPT2Config()
BATCH = 8
LENGTH = 512


def get_init_inputs():
    return [GPT2LMHeadModel, CONFIG, ["input_ids"]]


def get_inputs():
    return [tokens(CONFIG, BATCH, LENGTH)]
