"""What the tests of workers and sandboxes have a worker serve."""

from typing import Any

from burnish.judge.shared import Shared


class Served:
    def __init__(self, device):
        self.names = {"device": device}

    def run(self, code: str, *args: Any) -> Any:
        """The code sees `args`, and may set `answer`."""
        self.names |= {"args": args, "answer": None}
        exec(code, self.names)
        del self.names["args"]
        return self.names["answer"]

    def number(self, code: str) -> float:
        return self.run(code)

    def double(self, shared: Shared) -> None:
        for tensor in shared.remapped():
            tensor.mul_(2)
