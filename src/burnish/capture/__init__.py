"""From a user's model to plans of PyTorch calls."""

from burnish.capture.convert import Inexpressible
from burnish.capture.dynamo import Interceptor, Scope
from burnish.capture.exporting import Exported, export
from burnish.capture.inductor import autocast, compiled
from burnish.capture.pieces import Piece, Pieces
from burnish.capture.snapshot import Snapshot
from burnish.capture.state import State
from burnish.capture.tracer import trace

__all__ = [
    "Exported",
    "Inexpressible",
    "Interceptor",
    "Piece",
    "Pieces",
    "Scope",
    "Snapshot",
    "State",
    "autocast",
    "compiled",
    "export",
    "trace",
]
