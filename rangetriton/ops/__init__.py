"""`torch.library` operators: Triton kernels on CUDA, PyTorch elsewhere."""
