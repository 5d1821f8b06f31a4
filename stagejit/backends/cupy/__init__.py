"""The "cupy" back end: the loop IR as CUDA C, compiled by NVRTC and launched through CuPy."""
