"""BERT-base."""

from _from_config import Model as Model
from _from_config import tokens
from transformers import BertConfig, BertModel

CONFIG = BertConfig()
BATCH = 64
LENGTH = 128


def get_init_inputs():
    return [BertModel, CONFIG, ["input_ids"]]


def get_inputs():
    return [tokens(CONFIG, BATCH, LENGTH)]
