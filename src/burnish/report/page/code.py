"""Source in pieces that a page colours."""

from __future__ import annotations

from itertools import groupby

from pygments import token
from pygments.lexers import get_lexer_by_name

_LEXERS = {"triton": "python", "python": "python", "cpp": "cpp", "cuda": "cuda"}
_STYLES = {
    token.Comment.Preproc: "keyword",
    token.Comment: "comment",
    token.Keyword: "keyword",
    token.Name.Decorator: "keyword",
    token.Number: "literal",
    token.String: "literal",
}
_MOST_CHARACTERS = 300_000  # on one page. Colour beyond that would slow its making and its opening.


class Highlighter:
    """For one page, whose most important source comes first."""

    def __init__(self) -> None:
        self._left = _MOST_CHARACTERS

    def __call__(self, source: str, language: str) -> list[tuple[str, str]]:
        """Pairs of a style, which may be empty, and text."""
        if len(source) > self._left:
            return [("", source)]
        self._left -= len(source)
        tokens = get_lexer_by_name(_LEXERS[language], ensurenl=False).get_tokens(source)
        runs = groupby(tokens, lambda each: next((style for kind, style in _STYLES.items() if each[0] in kind), ""))
        return [(style, "".join(words for _, words in run)) for style, run in runs]
