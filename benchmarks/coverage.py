"""How much of each transformers architecture runs in Burnish's kernels, and whether it runs right.

    python benchmarks/coverage.py [NAME ...] [--device cuda] [--dtype bfloat16] [--out FILE] [--again]

Each is built small from its config, with random weights, and optimised frozen with `force=True` and no search. It is
right if the judge's last check passes, and if it then agrees with eager on new inputs, whose text is padded although
the example's was not. A run goes on from the results in FILE, and prints the table of docs/coverage.md.
"""

import argparse
import inspect
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import transformers
from _results import Results
from torch.utils._pytree import tree_leaves

from burnish import pipeline
from burnish.cli.targets import Example, choose_device
from burnish.core.errors import first_line
from burnish.judge import Judge

BATCH, LENGTH, SIDE, WIDTH, HEADS, VOCABULARY = 2, 24, 32, 64, 4, 128
# Of the largest difference over the largest value. The judge's bound is far tighter: this one is independent of it.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-1, torch.float16: 2e-2}

# The words that configs have for each size. A config gets those that it knows.
SMALL = {
    "hidden_size d_model embedding_size word_embed_proj_dim pooler_hidden_size projection_dim": WIDTH,
    "intermediate_size hidden_dim d_ff d_inner ffn_dim encoder_ffn_dim decoder_ffn_dim": 2 * WIDTH,
    "moe_intermediate_size shared_expert_intermediate_size": WIDTH // 2,
    "head_dim d_kv": WIDTH // HEADS,
    "num_attention_heads encoder_attention_heads decoder_attention_heads num_local_experts num_experts": HEADS,
    "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_key_value_heads num_experts_per_tok": 2,
    "vocab_size": VOCABULARY,
    "image_size": SIDE,
    "patch_size sliding_window": 8,
    "pad_token_id bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 3,
}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
WAVES = {"conv_dim": [16] * 3, "conv_kernel": [10, 3, 2], "conv_stride": [5, 2, 2], "num_conv_pos_embeddings": 16}
WAVES |= {"num_conv_pos_embedding_groups": 4}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"head_dim": 8, "num_key_value_heads": HEADS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}


def plain(names: str) -> dict[str, dict]:
    return {name: {} for name in names.split()}


# By kind: the class that builds it, and for each architecture what it needs beyond SMALL.
ARCHITECTURES = {
    "text encoder": (
        transformers.AutoModel,
        plain("bert roberta distilbert albert electra mpnet deberta deberta-v2 roformer convbert")
        | {"modernbert": {"local_attention": 8}, "esm": {"position_embedding_type": "rotary"}},
    ),
    "decoder": (
        transformers.AutoModelForCausalLM,
        plain("gpt2 gpt_neox gpt_bigcode opt bloom falcon mpt llama mistral qwen2 qwen3")
        | plain("gemma gemma2 gemma3_text phi phi3 olmo2 cohere granite starcoder2 mamba")
        | {"gptj": {"rotary_dim": 8}},
    ),
    "mixture of experts": (
        transformers.AutoModelForCausalLM,
        {"mixtral": {}, "qwen3_moe": {}, "gpt_oss": {}, "deepseek_v3": LATENT | {"first_k_dense_replace": 1}},
    ),
    "encoder-decoder": (transformers.AutoModelForSeq2SeqLM, plain("t5 mt5 bart pegasus")),
    "vision": (
        transformers.AutoModel,
        {"vit": {}, "dinov2": {}, "beit": {"use_relative_position_bias": True}}
        | {"swin": {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4, "patch_size": 2}}
        | {"resnet": STAGES, "regnet": STAGES | {"groups_width": 8}, "mobilenet_v2": {"depth_multiplier": 0.25}}
        | {"convnextv2": STAGES | {"num_stages": 2, "patch_size": 4}, "segformer": STAGES | {"num_encoder_blocks": 2}},
    ),
    "text and vision": (transformers.AutoModel, plain("clip siglip")),
    "audio": (
        transformers.AutoModel,
        {"whisper": {"max_source_positions": LENGTH}, "wav2vec2": WAVES, "wavlm": WAVES},
    ),
}
KINDS = {name: kind for kind, (_, names) in ARCHITECTURES.items() for name in names}


def small_config(kind: type, settings: dict) -> transformers.PreTrainedConfig:
    usual = kind()
    known = {
        key: value for key, value in usual.to_dict().items() if not isinstance(value, list | tuple) or "token" in key
    }
    sizes = {kind.attribute_map.get(word, word): size for words, size in SMALL.items() for word in words.split()}
    parts = {key: type(getattr(usual, key)) for key in kind.sub_configs if key in ("text_config", "vision_config")}
    given = {key: size for key, size in sizes.items() if key in known}
    config = kind(**given | {key: small_config(part, {}).to_dict() for key, part in parts.items()} | settings)
    config.use_cache = False
    return config


def build(name: str) -> torch.nn.Module:
    builder, settings = ARCHITECTURES[KINDS[name]]
    torch.manual_seed(0)
    model = builder.from_config(small_config(transformers.CONFIG_MAPPING[name], settings[name]))
    with torch.no_grad():
        # Biases start at 0 and norms at 1, which would let a kernel that ignores them pass.
        for weight in (each for each in model.parameters() if each.min() == each.max()):
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def inputs(model: torch.nn.Module, padding: int) -> dict[str, torch.Tensor]:
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(4, VOCABULARY, (BATCH, LENGTH))
    mask = torch.ones_like(tokens)
    tokens[0, LENGTH - padding :], mask[0, LENGTH - padding :] = 1, 0
    made = {
        "input_ids": tokens,
        "decoder_input_ids": torch.randint(4, VOCABULARY, (BATCH, LENGTH)),
        "pixel_values": torch.randn(BATCH, 3, SIDE, SIDE),
        "input_values": torch.randn(BATCH, 500),
        "input_features": torch.randn(BATCH, getattr(model.config, "num_mel_bins", 1), 2 * LENGTH),
    }
    return {key: made[key] for key in made if key in accepted} | (
        {"attention_mask": mask} if "input_ids" in accepted else {}
    )


def measure(name: str, judge: Judge, dtype: torch.dtype) -> dict:
    device, model = torch.device(str(judge.device)), build(name)
    example, other = (Example(model, (), inputs(model, padding)).placed(device, dtype) for padding in (0, 7))
    fast = pipeline.run(*example, pipeline.Options(0, frozen=True, force=True), judge=judge)
    with torch.no_grad():
        pairs = zip(tree_leaves(fast(**other.kwargs)), tree_leaves(model(**other.kwargs)), strict=True)
        errors = [(ours.double() - eager).abs().max() / eager.abs().max() for ours, eager in pairs]
    report, error = fast.report, torch.stack(errors).max().item()
    kept = [region for region in report.regions if not region.kernels]
    ours = sum(len(region.ops) * region.count for region in report.regions if region.kernels)
    left = Counter(report.left_to_pytorch) + Counter(op for region in kept for op in region.ops * region.count)
    return {
        "right": report.winner == "burnish" and not fast.fallbacks and error < TOLERANCES[dtype],
        "difference": error,
        "kernels": len(report.kernels),
        "time_share": report.kernel_share,
        "operator_share": ours / max(ours + left.total(), 1),
        "left_to_pytorch": dict(left.most_common()),
        "notes": [*report.notes, *fast.fallbacks, *(f"{' '.join(each.ops)}: {each.reason}" for each in kept)],
    }


def table(results: dict[str, dict]) -> str:
    lines = ["| Architecture | Kind | Right | Operators | Time | Left to PyTorch |", "|---|---|---|--:|--:|---|"]
    for name, result in results.items():
        shares = [f"{result[key]:.0%}" if key in result else "" for key in ("operator_share", "time_share")]
        left = ", ".join(f"`{op}`" for op in result.get("left_to_pytorch", ()))
        lines.append(f"| {' | '.join([name, KINDS[name], 'yes' if result['right'] else '**no**', *shares, left])} |")
    right = sum(result["right"] for result in results.values())
    return "\n".join([*lines, "", f"{right} of {len(results)} run right."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Default: all.")
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--out", type=Path, help="Default: benchmarks/results/DEVICE-coverage.json")
    parser.add_argument("--again", action="store_true", help="Also run those that have a result.")
    asked = parser.parse_args()
    if unknown := set(asked.names) - KINDS.keys():
        parser.error(f"There is no {unknown.pop()} among {', '.join(KINDS)}.")
    names, device = asked.names or list(KINDS), choose_device(asked.device)
    transformers.logging.set_verbosity_error()
    results = Results(asked.out, "coverage", device, {"dtype": asked.dtype}, ["transformers"])
    with Judge(device) as judge:
        for name in (name for name in names if asked.again or not results.get(name, {}).get("right")):
            start = time.monotonic()
            try:
                result = measure(name, judge, getattr(torch, asked.dtype))
            except Exception as error:  # it counts as wrong, and the rest still run
                result = {"right": False, "notes": [first_line(error)]}
            results.add(name, result)
            print(
                f"{name}: {'right' if result['right'] else 'WRONG'} in {time.monotonic() - start:.0f} s",
                *result["notes"],
                sep="\n  ",
                file=sys.stderr,
            )
            torch.compiler.reset()
    print(table({name: results[name] for name in names}))
    sys.exit(not all(results[name]["right"] for name in names))


if __name__ == "__main__":
    main()
