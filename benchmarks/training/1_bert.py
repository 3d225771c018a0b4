"""BERT-base, as it is fine-tuned to classify sequences."""

from _with_loss import CROSS_ENTROPY, labels, tokens
from _with_loss import Model as Model
from transformers import BertConfig, BertForSequenceClassification

# No dropout: a bare torch.compile draws other random numbers, so it would be judged wrong and drop out as a baseline.
CONFIG = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, problem_type=CROSS_ENTROPY)
BATCH = 64
LENGTH = 128


def get_init_inputs():
    return [BertForSequenceClassification, CONFIG, ["input_ids", "labels"]]


def get_inputs():
    return [tokens(CONFIG, BATCH, LENGTH), labels(CONFIG, BATCH)]
