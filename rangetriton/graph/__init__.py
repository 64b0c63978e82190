"""Capture a module as a graph, find its sites, and rewrite it with guards or fused kernels."""
