"""Sockets, connections and bodies: all that touches uvicorn. It imports without torch."""
