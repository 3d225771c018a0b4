"""The code that every export carries a copy of. It may import only the standard library, PyTorch, Triton and itself.

Much of it is traced by Dynamo, so it keeps to plain Python. Nothing here may import from `__future__`, since
KernelBench puts lines of its own before a solution.
"""
