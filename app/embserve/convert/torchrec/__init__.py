"""Imports a live TorchRec model. It is loaded only for an example that holds jagged tensors.

`torch.export` can't trace jagged tensors, whose sizes depend on their data. So the model is traced
on bags that are all padded to one length, and the server pads each request's bags in the same way.
"""
