"""Source in pieces that a page colours."""

from __future__ import annotations

from functools import cache
from itertools import groupby

from pygments import token
from pygments.lexer import Lexer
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
_MOST_CHARACTERS = 150_000  # on one page. Colour beyond that would slow its making and its opening.


class Highlighter:
    """For one page, whose most important source comes first."""

    def __init__(self) -> None:
        self._left = _MOST_CHARACTERS

    def __call__(self, source: str, language: str) -> list[tuple[str, str]]:
        """Pairs of a style, which may be empty, and text."""
        if len(source) > self._left:
            return [("", source)]
        self._left -= len(source)
        tokens = _lexer(language).get_tokens(source)
        runs = groupby(tokens, lambda each: _style(each[0]))
        return [(style, "".join(words for _, words in run)) for style, run in runs]


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(_LEXERS[language], ensurenl=False, stripnl=False)


@cache
def _style(kind: token._TokenType) -> str:
    return next((style for general, style in _STYLES.items() if kind in general), "")
