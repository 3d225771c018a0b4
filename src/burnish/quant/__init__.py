"""Low-bit weights: the ways to choose their codes, the layers that hold them, and what that costs in quality."""
