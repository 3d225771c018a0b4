"""llama.cpp as a rival: a Llama of transformers in its file format, and its own benchmark's time for a token."""

import json
import subprocess
from pathlib import Path

import gguf


def converted(lm, kind: str, programs: Path, folder: Path) -> Path:
    """Quantised by llama.cpp's own program. It has no tokenizer, which the benchmark does not use."""
    config, whole, file = lm.config, folder / "float32.gguf", folder / f"{kind}.gguf"
    if not whole.exists():
        writer = gguf.GGUFWriter(whole, "llama")
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        for name, weight in lm.named_parameters():
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, and not halves
                weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    subprocess.run([programs / "llama-quantize", whole, file, kind], check=True, capture_output=True)
    return file


def timed(file: Path, programs: Path, threads: int, context: int, tokens: int) -> dict:
    """The better of its two ways to attend. It leaves out the choice of a token, which Burnish's time includes."""
    flags = {"-m": file, "-t": threads, "-p": 0, "-n": tokens, "-d": context, "-r": 1, "-fa": "0,1", "-o": "json"}
    command = [programs / "llama-bench", *(str(word) for pair in flags.items() for word in pair)]
    best = max(json.loads(subprocess.run(command, check=True, capture_output=True).stdout), key=lambda x: x["avg_ts"])
    return {"token_seconds": 1 / best["avg_ts"], "build": best["build_number"], "bytes": best["model_size"]}
