"""The socket between a worker and its parent. Requests are pickles; answers are JSON, and are not trusted."""

from __future__ import annotations

import copyreg
import io
import json
import math
import os
import pickle
import pkgutil
import select
import socket
import struct
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

Wait = Callable[[int], None]  # returns once the socket may be read, or written, as `select.poll` spells it

_HEADER = struct.Struct("<Q8s")  # the length, and a ticket that an answer repeats, so that none can be sent ahead
_MOST_DESCRIPTORS = 253  # Linux's limit for one message
_LONGEST_ANSWER = 8 << 20
_DEEPEST_ANSWER = 32


class Descriptor:
    """Owns an open file. Inside a request, it arrives as the worker's own descriptor for the same file."""

    def __init__(self, number: int) -> None:
        self.number = number
        os.set_inheritable(number, False)
        weakref.finalize(self, os.close, number)

    def __reduce__(self) -> Any:
        raise TypeError("a descriptor can only be sent to a worker")


class ParentEnd:
    """It never blocks but in `wait`, which raises when time is up. A closed socket is an EOFError."""

    def __init__(self, end: socket.socket) -> None:
        self.socket, self._ticket = end, bytes(8)
        end.setblocking(False)

    def send(self, request: Any, wait: Wait) -> None:
        numbers: list[int] = []

        def enclose(descriptor: Descriptor) -> Any:
            numbers.append(descriptor.number)
            return Descriptor, (len(numbers) - 1,)

        body = pickled(request, {Descriptor: enclose})
        self._ticket = os.urandom(8)
        rest = memoryview(_HEADER.pack(len(body), self._ticket) + body)
        while rest:
            try:
                sent = socket.send_fds(self.socket, [rest], numbers) if numbers else self.socket.send(rest)
                rest, numbers = rest[sent:], []
            except BlockingIOError:
                wait(select.POLLOUT)
            except ConnectionError:
                raise EOFError from None

    def receive(self, wait: Wait, finite: bool) -> Any:
        """Raises ValueError for all but modest JSON in answer to the last request."""
        length, ticket = _HEADER.unpack(self._read(_HEADER.size, wait))
        if ticket != self._ticket:
            raise ValueError("nothing had asked for it")
        if length > _LONGEST_ANSWER:
            raise ValueError(f"it has {length} bytes")
        try:
            data = json.loads(self._read(length, wait))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        _vet(data, finite, _DEEPEST_ANSWER)
        return data

    def _read(self, length: int, wait: Wait) -> bytearray:
        data = bytearray()
        while len(data) < length:
            wait(select.POLLIN)
            with suppress(BlockingIOError):
                data += _some(self.socket, length - len(data))
        return data


class WorkerEnd:
    def __init__(self, number: int) -> None:
        os.set_inheritable(number, False)
        self._socket, self._ticket = socket.socket(fileno=number), bytes(8)
        self._socket.setblocking(True)

    def receive(self) -> Callable[[], Any]:
        """The next request, still to be unpickled: that maps memory, and may fail as the request itself may."""
        start, numbers, _, _ = socket.recv_fds(self._socket, _HEADER.size, _MOST_DESCRIPTORS)
        descriptors = [Descriptor(number) for number in numbers]
        length, self._ticket = _HEADER.unpack(start + self._read(_HEADER.size - len(start)))
        return _Unpickler(self._read(length), descriptors).load

    def send(self, data: Any) -> None:
        body = json.dumps(data).encode()
        self._socket.sendall(_HEADER.pack(len(body), self._ticket) + body)

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            data += _some(self._socket, length - len(data))
        return data


class _Unpickler(pickle.Unpickler):
    def __init__(self, body: bytearray, descriptors: list[Descriptor]) -> None:
        super().__init__(io.BytesIO(body))
        self._descriptors = descriptors

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._descriptors.__getitem__ if found is Descriptor else found


def pickled(value: object, reducers: Mapping[type, Callable[[Any], Any]] | None = None) -> bytes:
    """For another process of ours."""
    pickler = pickle.Pickler(body := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.memory_format: _by_name, **(reducers or {})}
    pickler.dump(value)
    return body.getvalue()


def _some(end: socket.socket, most: int) -> bytes:
    with suppress(ConnectionError):
        if data := end.recv(min(most, 1 << 20)):
            return data
    raise EOFError


def _vet(data: Any, finite: bool, depth: int) -> None:
    """Refuses what would fit a type, and yet trip the code that computes with it or prints it."""
    if not depth:
        raise ValueError("it is nested too deeply")
    if isinstance(data, str):
        data.encode()
    elif isinstance(data, int | float):
        if not (math.isfinite(data) if isinstance(data, float) else data.bit_length() <= 64):
            raise ValueError("a number in it is out of range")
    elif isinstance(data, dict):
        if finite and ("$float" in data or "$complex" in data):
            raise ValueError("a number in it is not finite and real")
        _vet([*data, *data.values()], finite, depth)
    elif data:
        for item in data:
            _vet(item, finite, depth - 1)


def _by_name(value: object) -> tuple[Any, ...]:
    """PyTorch's own way names the first module that has imported `torch`, which a worker may not have."""
    return pkgutil.resolve_name, (str(value),)
