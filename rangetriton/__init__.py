"""Range supervision against hardware bit flips, on fused Triton kernels."""
