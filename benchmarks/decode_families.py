"""Small models of several families through `optimize_decode`: is every step's logit within the error budget?

    python benchmarks/decode_families.py [FAMILY ...] [--dtype float32] [--device cpu] [--out FILE]

Weights are random, and Burnish's kernels are forced. Each model goes on from a padded batch and from one row. The judge
then holds the logits of all steps against the model on the whole text at once, with no cache, in float64.
"""

import argparse
import sys
from pathlib import Path

import torch
from _results import Results

import burnish
from burnish.core.device import Device
from burnish.judge import check_callables

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from language_models import FAMILIES, padded, small

TOKENS = 64
PROMPTS = [(90,), (70, 3, 41)]


def judged(fast, lm, lengths: tuple) -> dict:
    prompt = padded(*lengths, device=lm.device)
    asked = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "return_dict_in_generate": True, "output_logits": True}
    made = fast.generate(**prompt, **asked, do_sample=True)
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, TOKENS - 1), value=1)

    def at_once(text: torch.Tensor) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return lm(text, attention_mask=mask, position_ids=positions, use_cache=False).logits[:, -TOKENS:].contiguous()

    ours = {"ours": lambda _: torch.stack(made.logits, 1).to(lm.dtype)}
    verdict = check_callables(at_once, ours, [made.sequences[:, :-1].contiguous()], own_inputs_only=["ours"])["ours"]
    return {
        "status": verdict.status,
        "reason": verdict.reason,
        "error": verdict.error,
        "eagers": verdict.reference_error,
    }


def measure(family: str, flags: argparse.Namespace) -> dict:
    lm = small(family, getattr(torch, flags.dtype), flags.device)
    fast = burnish.optimize_decode(lm, 512, max_batch=4, budget=0, force=True, on_miss="raise")
    reports = fast.report, fast.prefill_report
    return {
        "texts": [judged(fast, lm, lengths) for lengths in PROMPTS],
        "winners": [report.winner for report in reports],
        "left_to_pytorch": [report.left_to_pytorch for report in reports],
        "notes": [note for report in reports for note in report.notes],
        "rejections": [reason for report in reports for region in report.regions for reason in region.rejections],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    if unknown := set(flags.families) - FAMILIES.keys():
        parser.error(f"there is no family {unknown.pop()!r}")
    results = Results(flags.out, f"decode-families-{flags.dtype}", Device.of(flags.device), {}, ["transformers"])
    for family in flags.families or FAMILIES:
        if family not in results:
            results.add(family, measure(family, flags))
        print(family, results[family], flush=True)


if __name__ == "__main__":
    main()
