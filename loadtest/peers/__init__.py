"""The servers that embserve is compared with.

`environments`, `export` and `launch` run beside embserve. The rest runs in a peer's environment.
"""
