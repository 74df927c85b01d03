"""Kernels for CPUs, in C++. Each has a plain counterpart in torch, which runs where they cannot be compiled."""
