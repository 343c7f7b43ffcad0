"""The one GEMM: dense, batched and integer products, convolutions and attention all run on it."""
