"""The Triton kernels. Each takes pointers, then sizes, then `K`, which holds its constants."""
