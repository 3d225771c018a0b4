"""How one matmul or convolution is done, and the text by which settings name that."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """As text it is `way`, then `:count` and `*block` if it has them."""

    way: str = "direct"
    # The shares of a matmul's depth, or the last dimensions of a transposed convolution whose phases share a tile.
    count: int | None = None
    block: int | None = None  # the neighbouring results of a plain convolution that share a tile's row

    @staticmethod
    def parse(text: str) -> Recipe:
        text, _, block = text.partition("*")
        way, _, count = text.partition(":")
        return Recipe(way, int(count) if count else None, int(block) if block else None)

    def __str__(self) -> str:
        numbers = {":": self.count, "*": self.block}
        return self.way + "".join(f"{sign}{number}" for sign, number in numbers.items() if number is not None)
