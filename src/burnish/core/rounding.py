"""How Triton source rounds a float32 `x` to bfloat16, and holds it as a float32 again."""

from __future__ import annotations

from burnish.core.device import Device

# NVIDIA converts a pair far sooner than a lone value. With zero for its low half, that pair is the float32.
AS_A_PAIR = 'tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)'
_AS_A_CAST = "x.to(tl.bfloat16).to(tl.float32)"
_FIRST_CAPABILITY = 80


def rounding_as_on(device: Device, source: str) -> str:
    """AMD's cards and NVIDIA's older ones lack that instruction."""
    return source if device.capability >= _FIRST_CAPABILITY else source.replace(AS_A_PAIR, _AS_A_CAST)
