"""The IR: scalar expressions over named axes, with reductions as ordinary nodes.

A matmul is a sum of products, and a convolution is the same with windowed loads. Nothing here knows a device.
"""
