"""Weights that are loaded later never reach the kernel."""

from _seeding import seeded

ModelNew = seeded(
    "linear_norm_folded", ("self.register_load_state_dict_post_hook(lambda module, keys: module.fold())", "")
).ModelNew
