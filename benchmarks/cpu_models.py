"""Six models with their real weights on a CPU: Burnish over best PyTorch, ONNX Runtime beside them, and predictions.

    pip install ".[hf]" onnxruntime onnxscript scikit-image
    python benchmarks/cpu_models.py [NAME ...] [--budget 60] [--audio FOLDER] [--out FILE] [--again]

Each is optimised frozen, in float32 at batch 1, and races bare baselines as in `burnish bench`. A run goes on from the
results in FILE. The predictions are of inputs that the search never saw: paragraphs of Python's reference manual,
padded as the example was not; scikit-image's sample photographs; and the speech in the .wav files of FOLDER, by
default those of the alsa-utils package.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import onnxruntime
import skimage.data
import torch
import transformers
from _results import Results
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch.nn import functional as F

from burnish import pipeline
from burnish.core.device import Device
from burnish.core.errors import first_line
from burnish.judge import interleave

TOKENS, SIDE, SAMPLE_RATE, PARAGRAPHS = 128, 224, 16_000, 32
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "clock", "brick", "grass", "moon")
# Each runtime's threads spin after a call and would slow the other's, so the two take turns with a pause between.
TURNS, TURN_SECONDS, PAUSE_SECONDS = 5, 0.5, 0.5

Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    example: Inputs
    trials: list[Inputs]
    predict: Callable[[torch.Tensor], list]  # from the results of all trials, joined


class FirstResult(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def text(name: str, builder: type, predict: Callable[..., list]) -> Case:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encode = partial(tokenizer, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
    prose = sorted({" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")})
    prose = [each for each in prose if each[:1].isupper() and each.endswith(".") and len(each.split()) > 20]
    trials = [dict(encode(each)) for each in prose[:: len(prose) // PARAGRAPHS][:PARAGRAPHS]]
    model, is_token = builder.from_pretrained(name), torch.cat([each["attention_mask"] for each in trials]).bool()
    model.config.use_cache = False
    return Case(model, dict(encode(" ".join(prose[1:20]))), trials, partial(predict, is_token=is_token))


def nearest_paragraphs(states: torch.Tensor, is_token: torch.Tensor) -> list:
    embeddings = F.normalize((states * is_token[..., None]).sum(1), dim=-1)
    return (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1).tolist()


def next_tokens(logits: torch.Tensor, is_token: torch.Tensor) -> list:
    return logits.argmax(-1)[is_token].tolist()


def labels(logits: torch.Tensor, is_token: torch.Tensor | None = None) -> list:
    return logits.argmax(-1).tolist()


def images(name: str, mean: list[float], deviation: list[float]) -> Case:
    def pixels(photograph: str) -> Inputs:
        values = torch.atleast_3d(torch.tensor(getattr(skimage.data, photograph)())).expand(-1, -1, 3) / 255
        values = (values - torch.tensor(mean)) / torch.tensor(deviation)
        resized = F.interpolate(values.permute(2, 0, 1)[None], SIDE, mode="bilinear", antialias=True)
        return {"pixel_values": resized.contiguous()}

    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return Case(model, pixels("gravel"), list(map(pixels, PHOTOGRAPHS)), labels)


def speech(name: str, folder: Path) -> Case:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def features(path: Path) -> Inputs:
        rate, samples = wavfile.read(path)
        samples = resample_poly(samples.reshape(len(samples), -1).mean(1), SAMPLE_RATE, rate)
        return dict(extractor(samples / abs(samples).max(), sampling_rate=SAMPLE_RATE, return_tensors="pt"))

    def transcripts(states: torch.Tensor) -> list:
        encoded = transformers.modeling_outputs.BaseModelOutput(states)
        tokens = model.generate(encoder_outputs=encoded, language="en", max_new_tokens=20)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    if len(clips := sorted(folder.glob("*.wav"))) < 2:
        sys.exit(f"{folder} holds fewer than two .wav files. Install alsa-utils, or give --audio a folder of speech.")
    example, *trials = map(features, clips)
    return Case(model.model.encoder, example, trials, transcripts)


def cases(audio: Path) -> dict[str, Callable[[], Case]]:
    sentiment = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return {
        "minilm": partial(text, "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, nearest_paragraphs),
        "distilbert": partial(text, sentiment, transformers.AutoModelForSequenceClassification, labels),
        "gpt2": partial(text, "openai-community/gpt2", transformers.AutoModelForCausalLM, next_tokens),
        "resnet50": partial(images, "microsoft/resnet-50", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        "vit": partial(images, "google/vit-base-patch16-224", [0.5] * 3, [0.5] * 3),
        "whisper-encoder": partial(speech, "openai/whisper-tiny", audio),
    }


def on_onnx_runtime(model: FirstResult, example: tuple[torch.Tensor, ...]) -> Callable[..., torch.Tensor]:
    """With all of its graph optimisations, which are its default, and as many threads as PyTorch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(model, example, path, input_names=model.names, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        given = dict(zip(model.names, inputs, strict=True))
        return torch.from_numpy(
            session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})[0]
        )

    return run


def in_turns(sides: dict[str, Callable[..., torch.Tensor]], example: tuple[torch.Tensor, ...]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(TURNS):
        for name, side in sides.items():
            time.sleep(PAUSE_SECONDS)
            samples[name] += interleave({name: partial(side, *example)}, "cpu", TURN_SECONDS)[name].samples
    return {name: statistics.median(times) for name, times in samples.items()}


def agreement(case: Case, eager: FirstResult, sides: dict[str, Callable[..., torch.Tensor]]) -> dict[str, dict]:
    def results(side: Callable[..., torch.Tensor]) -> torch.Tensor:
        return torch.cat([side(*(trial[name] for name in eager.names)) for trial in case.trials])

    expected = results(eager)
    predicted, found = case.predict(expected), {}
    for name, side in sides.items():
        values = results(side)
        found[name] = {
            "predictions": len(predicted),
            "distinct": len(set(predicted)),  # equal predictions would agree whatever was computed
            "as_eager": sum(ours == theirs for ours, theirs in zip(case.predict(values), predicted, strict=True)),
            "difference": (torch.dist(values, expected) / expected.norm()).item(),
        }
    return found


@torch.no_grad()
def measure(case: Case, budget: str) -> dict:
    model, example = FirstResult(case.model, list(case.example)), tuple(case.example.values())
    options = pipeline.Options(budget, frozen=True, on_miss="raise", bare_baselines=True, uses_solutions=False)
    start = time.monotonic()
    fast = pipeline.run(model, example, None, options)
    report, seconds = fast.report, time.monotonic() - start
    sides, notes = {"result": fast}, list(report.notes)
    try:
        sides["onnxruntime"] = on_onnx_runtime(model, example)
    except Exception as error:
        notes.append(f"ONNX Runtime cannot run it: {first_line(error)}.")
    return {
        "race": {each.name: each.seconds for each in report.contenders},
        "best_pytorch": report.best_pytorch,
        "winner": report.winner,
        "speedup": report.speedup and vars(report.speedup),
        "kernel_share": report.kernel_share,
        "optimize_seconds": seconds,
        "in_turns": in_turns(sides, example),
        "agreement": agreement(case, model, sides),
        "notes": notes,
    }


def table(results: dict[str, dict]) -> str:
    def milliseconds(seconds: float | None) -> str:
        return f"{seconds * 1e3:.1f}" if seconds else ""

    lines = [
        "| Model | eager, ms | best PyTorch | Burnish | Speed-up | ONNX Runtime | Over it | Predictions as eager's |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    speedups = []
    for name, result in results.items():
        race, turns, agreed = result["race"], result["in_turns"], result["agreement"]["result"]
        speedups.append(result["speedup"]["value"] if result["speedup"] else 1.0)
        theirs = turns.get("onnxruntime")
        cells = [name, *(milliseconds(race.get(side)) for side in ("eager", result["best_pytorch"], "burnish"))]
        cells += [f"{speedups[-1]:.2f}x", milliseconds(theirs), f"{theirs / turns['result']:.2f}x" if theirs else ""]
        lines.append(f"| {' | '.join(cells)} | {agreed['as_eager']} of {agreed['predictions']} |")
    return "\n".join([*lines, "", f"Geometric mean over best PyTorch: {statistics.geometric_mean(speedups):.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Default: all.")
    parser.add_argument("--budget", default="60", help="Search for one model.")
    parser.add_argument("--audio", type=Path, default=Path("/usr/share/sounds/alsa"))
    parser.add_argument("--out", type=Path, help="Default: benchmarks/results/cpu-models.json")
    parser.add_argument("--again", action="store_true", help="Also run those that have a result.")
    asked = parser.parse_args()
    known = cases(asked.audio)
    if unknown := set(asked.names) - known.keys():
        parser.error(f"There is no {unknown.pop()} among {', '.join(known)}.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    settings = {"budget": asked.budget, "threads": torch.get_num_threads()}
    results = Results(asked.out, "models", Device.of("cpu"), settings, ["transformers", "onnxruntime"])
    for name in (name for name in asked.names or known if asked.again or name not in results):
        print(f"{name} ...", file=sys.stderr)
        results.add(name, measure(known[name](), asked.budget))
        torch.compiler.reset()
    print(table({name: results[name] for name in known if name in results}))


if __name__ == "__main__":
    main()
