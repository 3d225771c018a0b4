"""A place's part in a search: `python -m burnish.search.searcher DEVICE PIPE`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from burnish.core.device import Device
from burnish.judge import Judge
from burnish.judge.channel import pickled
from burnish.search.loop import search
from burnish.search.places import attach
from burnish.search.spreading import Done, Share


class _FarStore:
    """The store at the other end of the pipe."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, method)

    def _ask(self, *request: object) -> Any:
        self._pipe.send_bytes(pickled(request))
        return self._pipe.recv()


def serve(device: Device, pipe: Connection) -> None:
    store: Any = _FarStore(pipe)
    with Judge(device) as judge, torch.no_grad(), suppress(EOFError):
        while True:
            share: Share = pipe.recv()
            share.settings.apply()
            judge.wait_until_ready()  # before the budget starts to run
            with warnings.catch_warnings(record=True) as caught:
                search(share.tasks, share.proposers, judge, store, share.budget, share.force)
            del share  # and its tensors
            pipe.send(Done([str(each.message) for each in caught if each.category is RuntimeWarning]))


if __name__ == "__main__":
    serve(Device.of(sys.argv[1]), attach(sys.argv[2]))
