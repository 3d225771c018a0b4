"""From a user's model to plans of PyTorch calls."""

from burnish.capture.convert import Inexpressible
from burnish.capture.tracer import trace

__all__ = ["Inexpressible", "trace"]
