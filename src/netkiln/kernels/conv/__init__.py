"""The convolutions that are more than one GEMM, or none: depthwise, Winograd, and fused blocks."""
