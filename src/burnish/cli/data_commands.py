"""The commands that write files to work on or to learn from."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from burnish.cli import flags, output
from burnish.cli.failures import Status, reported
from burnish.core.errors import BurnishError
from burnish.core.llm import LLM

app = typer.Typer()


@app.command()
def draft(
    description: Annotated[str, typer.Argument(metavar="DESCRIPTION", help="What the model computes, with its sizes.")],
    llm: Annotated[str, typer.Option(metavar="NAME", help="openai:MODEL or anthropic:MODEL.")],
    out: Annotated[Path, typer.Option(help="The new problem file.")],
    llm_time: flags.LlmTime = str(LLM.time),
    llm_tokens: flags.LlmTokens = LLM.tokens,
    llm_cost: flags.LlmCost = None,
    llm_prices: flags.LlmPrices = None,
    llm_reply_tokens: flags.LlmReplyTokens = LLM.reply_tokens,
    json: flags.Json = False,
) -> None:
    """Have an LLM write a problem file, for you to read and then optimise."""
    with reported(resumes=False):
        asked = LLM(llm, llm_time, llm_tokens, llm_cost, flags.prices(llm_prices), llm_reply_tokens)
        output.check_writable(out)
        if os.path.lexists(out):
            raise BurnishError(f"{out} exists, and is left as it is. Give --out a new name.")
        from burnish.agents import draft
        from burnish.agents.llm import Chat
        from burnish.core.codec import encode

        with Chat(asked) as chat:
            try:
                text, fault = draft.draft(description, chat), ""
            except draft.DraftFailed as failure:
                text, fault = failure.text, str(failure)
            spent = encode(chat.report())
        output.create(out, text)
        outcome = f"It does not work yet. {fault}" if fault else "Read it first: `burnish optimize` will run it as you."
        output.show({"file": str(out), "fault": fault, "agent": spent}, f"Wrote {out}. {outcome}\n", json)
        sys.exit(Status.REJECTED if fault else Status.DONE)


@app.command()
def problems(
    out: Annotated[Path, typer.Option(help="The folder for the problem files.")],
    count: Annotated[int, typer.Option(min=1, help="How many.")] = 100,
    seed: Annotated[int, typer.Option(help="The same seed gives the same problems.")] = 0,
    size: Annotated[str, typer.Option(help="Of their tensors: small, medium or large.")] = "medium",
    json: flags.Json = False,
) -> None:
    """Generate new problem files."""
    with reported(resumes=False):
        from burnish.learning import problems
        from burnish.report import text

        output.check_writable(out)
        scale: Any = size
        new = list(problems.generate(seed, count, scale))
        if others := sorted({file.stem for file in out.glob("*.py")} - {each.name for each in new}):
            raise BurnishError(f"{out} holds {others[0]}.py too, and is left as it is. Use a new folder.")
        files = problems.write(new, out)
        output.show({"files": list(map(str, files))}, f"Wrote {text.counted(len(files), 'problem')} in {out}.\n", json)
