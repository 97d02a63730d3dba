"""The servers and kernels that embserve is compared with.

`environments`, `export`, `fastapi_gpu_server`, `launch` and `triton_lookup` run in embserve's
environment. The other modules run in a peer's own environment.
"""
