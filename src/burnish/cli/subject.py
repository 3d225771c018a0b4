"""The model that an agent works on. Its regions keep their names for as long as all of this is the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from burnish.cli.flags import BUDGET

if TYPE_CHECKING:
    from burnish.cli.targets import Request
    from burnish.pipeline import Options


@dataclass(frozen=True)
class Subject:
    """Give the same to regions, task and assemble. Only `target` is needed.

    `target` is a problem file, file.py:callable, hf:NAME, timm:NAME or a .pt2 export.
    `budget` is the compiler's time to search, such as "90s". With `live` the weights may change between calls.
    `dtype` casts the model. `batch`, `sequence` and `image` size an hf: or timm: target.
    `device` is cpu, cuda or cuda:N.
    `precision` is "match", or "tf32" or "bf16" to let matmuls and convolutions round their float32 operands.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}  # the MCP server takes one as an argument

    target: str
    budget: str | float = BUDGET
    live: bool = False
    dtype: str | None = None
    batch: int | None = None
    sequence: int | None = None
    image: int | None = None
    device: str | None = None
    precision: str = "match"

    def request(self) -> Request:
        from burnish.cli.targets import Request, choose_device

        return Request(self.target, choose_device(self.device), self.dtype, self.batch, self.sequence, self.image)

    def options(self, **others: Any) -> Options:
        from burnish.pipeline import Options

        return Options(self.budget, frozen=not self.live, precision=self.precision, **others)
