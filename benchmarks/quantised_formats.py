"""Real weights and real text: each format's bits, its loss in quality, and the time of a token's step.

    python benchmarks/quantised_formats.py --text test.txt --calibration valid.txt [--way int4/64+gptq ...] [--out FILE]

A way is a format, with "+gptq" or "+rotate"; or "A,B,C@BITS" for a choice among formats. Its step, at batch 1, goes
through the whole line. The machine's speed drifts, so the steps of one run take turns at its end.
"""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from _results import Results
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish import pipeline
from burnish.core.device import Device
from burnish.decode import cache
from burnish.decode.step import Stepper
from burnish.judge import interleave
from burnish.quant.quantiser import quantise

FULL_SIZE = "full size"
# SmolLM2's rows are 576 wide, which groups of 128 do not divide.
WAYS = [
    *(FULL_SIZE, "int8/64", "mxint8", "fp8", "int7/64", "int6/64", "fp6/64", "int5/64"),
    *("int4/32", "int4/64", "nf4", "cubic4/64", "learned4/64", "mxfp4", "nvfp4", "intfp4"),
    *("int3/64", "int2/64", "ternary/64"),
    *("int4/64+rotate", "int4/64+gptq", "int4/64+gptq+rotate", "int3/64+gptq", "int3/64,int4/64,int6/64@4.25+gptq"),
]
CONTEXT, CAPACITY = 64, 128


def wishes_of(way: str, text: torch.Tensor, calibration: torch.Tensor) -> burnish.Weights:
    choice, *extras = way.split("+")
    formats, _, bits = choice.partition("@")
    options = {"method": "gptq" if "gptq" in extras else "round", "rotate": "rotate" in extras}
    size = float(bits) if bits else None
    return burnish.Weights(formats.split(","), **options, text=text, calibration=calibration, bits=size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=4096, help="of each, from its start")
    parser.add_argument("--way", nargs="+", default=WAYS)
    parser.add_argument("--budget", default="0")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    device, files = Device.of(flags.device), (flags.text, flags.calibration)
    settings = {name: getattr(flags, name) for name in ("model", "tokens", "budget")}
    results = Results(flags.out, "formats", device, settings | {"texts": [x.name for x in files]}, ["transformers"])
    dtype = torch.float32 if device.kind == "cpu" else torch.bfloat16
    lm = AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype).to(flags.device)
    encode = partial(AutoTokenizer.from_pretrained(flags.model), return_tensors="pt", verbose=False)
    texts = [encode(file.read_text("utf-8"))["input_ids"][:, : flags.tokens] for file in files]
    token, filled = texts[0][:, :1].to(lm.device), cache.allocate(cache.one_token(lm), 1, CAPACITY)
    example = token, token.new_tensor(CONTEXT), torch.zeros_like(token), [each.normal_() for each in filled]
    options = pipeline.Options(flags.budget, frozen=True, on_miss="raise", force=True, own_floats=True)
    steps = {}
    for way in flags.way:
        twin, account = (lm, None) if way == FULL_SIZE else quantise(lm, wishes_of(way, *texts))
        fast = pipeline.run(Stepper(twin), example, None, options)
        steps[way] = partial(fast, *example)
        quality = {"bits": account.bits, "bytes": account.bytes, **asdict(account.loss)} if account else {}
        results.add(way, {**quality, "winner": fast.report.winner, "notes": fast.report.notes})
        print(way, results[way], flush=True)
    with torch.no_grad():
        for way, timing in interleave(steps, device, 2.0 * len(steps)).items():
            results.add(way, results[way] | {"step_seconds": timing.seconds})
            print(f"{way}: {1e3 * timing.seconds:.2f} ms")


if __name__ == "__main__":
    main()
