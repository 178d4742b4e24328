"""Running on the GPU: the driver, memory, CUDA graphs and callers' tensors."""
