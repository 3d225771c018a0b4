"""Small causal models of transformers, with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from burnish.capture import State, export
from burnish.core.tree import Flat
from burnish.decode import cache
from burnish.decode.step import Stepper

VOCABULARY, END, PAD = 96, 2, 0
USUAL = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
FAMILIES = {
    "llama": USUAL,
    "qwen2": USUAL,
    "qwen3": USUAL | {"head_dim": 32},
    "mistral": USUAL | {"sliding_window": 100},
    "gemma": USUAL | {"head_dim": 32, "num_key_value_heads": 1},
    "gemma2": USUAL | {"head_dim": 32, "sliding_window": 100, "attn_implementation": "eager"},
    "phi": USUAL,
    "phi3": USUAL,
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4},
    "mixtral": USUAL | {"num_local_experts": 4},
}


def small(family, dtype=torch.float32, device="cpu", **changes):
    """Its weights are large enough for attention to tell its keys apart, and its norms are no identities."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": END, "pad_token_id": PAD}
    config = AutoConfig.for_model(family, **tokens | {"initializer_range": 0.1} | FAMILIES[family] | changes)
    lm = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for weight in lm.parameters():
        if weight.ndim == 1:
            weight += 0.1 * torch.randn_like(weight)
    return lm.to(device)


def padded(*lengths, device="cpu"):
    """Prompts, padded on the left."""
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    tokens = torch.randint(END + 1, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def one_step(lm, rows=1, slot=300, capacity=640, kv_cache=None):
    """The step, its captured plan, and that plan's arguments and weights."""
    filled = [each.normal_() for each in cache.allocate(cache.one_token(lm), rows, capacity)]
    stepper, filled = Stepper(lm, kv_cache), cache.coded(filled, kv_cache)
    tokens, starts = padded(*[1] * rows)["input_ids"], torch.arange(rows)[:, None] * 70
    arguments = (*(each.to(lm.device) for each in (tokens, torch.tensor(slot), starts)), filled)
    with torch.no_grad():
        results = Flat(stepper(*arguments[:3], [each.clone() for each in filled])).tree
        exported = export(stepper, arguments, {}, results)
    held = State(stepper).tensors
    return stepper, exported.plan, [*arguments[:3], *filled], [held[paths[0]] for paths in exported.held]
