"""Attention: one function, several mechanisms."""

from raytrain.models.attention.choose import attention, without_cudnn, without_kernels

__all__ = ["attention", "without_cudnn", "without_kernels"]
