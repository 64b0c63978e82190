"""Triton kernels and their launchers. Installed as `rangetriton.kernels`."""
