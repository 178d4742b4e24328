"""GEMM and attention in plain Triton, for every GPU but sm_90 and for FP32."""
