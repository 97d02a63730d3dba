"""Turns a request into checked ids and tensors, before the request is queued."""
