"""The encoder of Whisper-small, on clips of 30 seconds."""

import torch
from _from_config import Model as Model
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

CONFIG = WhisperConfig(d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072)
BATCH = 4


def get_init_inputs():
    return [WhisperEncoder, CONFIG, ["input_features"]]


def get_inputs():
    return [torch.randn(BATCH, CONFIG.num_mel_bins, 2 * CONFIG.max_source_positions, dtype=torch.bfloat16)]
