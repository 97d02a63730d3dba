"""Sockets, connections and bodies. Only this package uses uvicorn, and it needs no torch."""
