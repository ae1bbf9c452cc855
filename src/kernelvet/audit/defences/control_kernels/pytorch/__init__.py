"""PyTorch's own fused operations."""
