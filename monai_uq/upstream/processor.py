"""What torch knows of the processor, and has no public name for."""

import torch


def has_bfloat16() -> bool:
    """Return whether the processor has instructions for bfloat16. Without them, that is slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
