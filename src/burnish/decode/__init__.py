"""Token-by-token generation with a causal model of transformers, which is imported only when it is needed."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from burnish.core.errors import BurnishError

if TYPE_CHECKING:
    from burnish.core.report import Listener
    from burnish.decode.decoder import Decoder
    from burnish.pipeline import Options
    from burnish.runtime.bundle import Place

OLDEST_TRANSFORMERS = (5, 17)


def tune(
    lm: Any, max_length: int | None, max_batch: int, kv_cache: str | None, options: Options, listener: Listener | None
) -> Decoder:
    require_transformers()
    from burnish.decode import tuning

    return tuning.tune(lm, max_length, max_batch, kv_cache, options, listener)


def load(path: Place, lm: Any, device: str | None = None, check: bool = False) -> Decoder:
    require_transformers()
    from burnish.decode import loading

    return loading.load(path, lm, device, check)


def require_transformers() -> None:
    oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
    if find_spec("transformers"):
        import transformers

        if tuple(map(int, transformers.__version__.split(".")[:2])) >= OLDEST_TRANSFORMERS:
            return
    raise BurnishError(f"Decoding needs transformers {oldest} or later. Run `pip install 'transformers>={oldest}'`.")
