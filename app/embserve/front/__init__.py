"""Runs the HTTP and gRPC servers, in the engine's process or in HTTP workers of their own."""
