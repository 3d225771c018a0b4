"""Modules with low-bit weights."""

import torch


def as_function(module):
    """A function of its input and then its tensors, and those."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])

    def function(x, *values):
        return torch.func.functional_call(module, dict(zip(tensors, values, strict=True)), (x,))

    return function, [tensor.detach() for tensor in tensors.values()]


def weights_of(packed):
    return packed.dense(packed.words)
