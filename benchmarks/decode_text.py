"""Real weights in float32: whether greedy text is eager's, and how near a token comes to the memory floor.

    python benchmarks/decode_text.py [NAME ...] [--device cpu] [--budget 60] [--out FILE]

Each model makes 128 tokens from each of ten model-written prompts. Where a text departs from eager's, the result has
the gap between the two tokens' logits in eager, beside the largest error of a logit up to there.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from _decoding import rivals, shown, timed
from _results import Results
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish.core.device import Device
from burnish.decode.floor import read_bandwidth, token_bytes

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TOKENS = 128
PROMPTS = [
    "The harbour opens at six, when the first boats",
    "Explain why the sky is blue to a child of eight.",
    "def merge_sorted(left, right):",
    "List three differences between a frog and a toad.",
    "In 1854 the city decided to rebuild its only bridge, because",
    "Translate into French: The library closes early on Sundays.",
    "A train leaves at 9:40 and arrives at 13:05. How long is the journey?",
    "Write a short poem about a lighthouse in winter.",
    "Dear landlord, the heating has been out since Tuesday, and",
    "What should I cook with rice, two eggs, spinach and half a lemon? I have twenty minutes and one pan.",
]


def encoded(tokenizer, text: str) -> torch.Tensor:
    if not tokenizer.chat_template:
        return tokenizer(text, return_tensors="pt")["input_ids"]
    turn = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def compared(fast, lm, prompt: torch.Tensor) -> dict:
    asked = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_logits": True}
    ours, eagers = (side.generate(prompt, attention_mask=torch.ones_like(prompt), **asked) for side in (fast, lm))
    pairs = zip(*(each.sequences[0, prompt.shape[1] :].tolist() for each in (ours, eagers)), strict=True)
    same, (our, their) = next(((at, pair) for at, pair in enumerate(pairs) if pair[0] != pair[1]), (TOKENS, (0, 0)))
    errors = [(a - b).abs().max().item() for a, b in zip(ours.logits[: same + 1], eagers.logits, strict=False)]
    gap = (eagers.logits[same][0, their] - eagers.logits[same][0, our]).item() if same < TOKENS else None
    return {"same_tokens": same, "gap": gap, "largest_difference": max(errors)}


def measure(name: str, flags: argparse.Namespace) -> dict:
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(flags.device)
    tokenizer, device = AutoTokenizer.from_pretrained(name), Device.of(flags.device)
    lm.generation_config.pad_token_id = tokenizer.eos_token_id
    start = time.perf_counter()
    fast = burnish.optimize_decode(lm, 1024, max_batch=1, budget=flags.budget, against="eager", on_miss="raise")
    tuning_seconds = time.perf_counter() - start
    prompts = [encoded(tokenizer, text).to(flags.device) for text in PROMPTS]
    texts = [compared(fast, lm, prompt) for prompt in prompts]
    times = timed({**rivals(lm, flags.mode), "burnish": fast.generate}, prompts[-1], TOKENS, flags.rounds)
    # The machine's speed drifts, so the floor is measured in turns with Burnish.
    read, shares = token_bytes(lm, prompts[-1].shape[1] + TOKENS / 2), []
    for _ in range(flags.rounds):
        seconds = timed({"burnish": fast.generate}, prompts[-1], TOKENS, 1)["burnish"]["token_seconds"]
        shares.append({"bandwidth": (bandwidth := read_bandwidth(device)), "share": read / bandwidth / seconds})
    return {
        "texts": texts,
        "times": times,
        "token_bytes": read,
        "floors": shares,
        "share_of_floor": statistics.median(each["share"] for each in shares),
        "tuning_seconds": tuning_seconds,
        "notes": [*fast.report.notes, *fast.prefill_report.notes],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS, metavar="NAME")
    parser.add_argument("--mode", nargs="*", default=["default"], help="of torch.compile")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--budget", default="60")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    settings = {name: getattr(flags, name) for name in ("mode", "rounds", "budget")}
    results = Results(flags.out, "decode-text", Device.of(flags.device), settings, ["transformers"])
    for name in flags.names:
        if name not in results:
            results.add(name, measure(name, flags))
        result = results[name]
        equal = sum(text["same_tokens"] == TOKENS for text in result["texts"])
        print(f"{name}: {equal} texts equal; {result['share_of_floor']:.0%} of the floor; {shown(result['times'])}")


if __name__ == "__main__":
    main()
