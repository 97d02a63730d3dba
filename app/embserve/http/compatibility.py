"""Whether a new version takes the requests that an older one's metadata told callers to send."""

from embserve.http import describe
from embserve.http.schemas import TensorMetadata
from embserve.model.manifest import Manifest


def breaks(old: Manifest, new: Manifest) -> str | None:
    """The first change that would, or None."""
    before = {tensor.name: (tensor, optional) for tensor, optional in describe.inputs(old)}
    after = {tensor.name: (tensor, optional) for tensor, optional in describe.inputs(new)}
    for name, (sent, _) in before.items():
        if name not in after:
            return f"the input {name!r} is gone"
        if not _takes(wanted := after[name][0], sent):
            return f"the input {name!r} is now {_form(wanted)}, not {_form(sent)}"
    for name, (_, optional) in after.items():
        if not optional and (name not in before or before[name][1]):
            return f"the input {name!r} is now required"
    if _sparse_order(old, new) != _sparse_order(new, old):
        return "the features are in another order, which changes the meaning of 'sparse.values'"
    given = {output.name for output in describe.outputs(new)}
    for output in describe.outputs(old):
        if output.name not in given:
            return f"the output {output.name!r} is gone"
    return None


def _takes(wanted: TensorMetadata, sent: TensorMetadata) -> bool:
    # An integer or a float may be sent in any width.
    return (
        wanted.datatype.rstrip("0123456789") == sent.datatype.rstrip("0123456789")
        and len(wanted.shape) == len(sent.shape)
        and all(size in (-1, given) for size, given in zip(wanted.shape, sent.shape, strict=True))
    )


def _form(tensor: TensorMetadata) -> str:
    return f"{tensor.datatype} {tensor.shape}"


def _sparse_order(manifest: Manifest, other: Manifest) -> list[str]:
    shared = {spec.name for spec in other.inputs if other.holds_ids(spec)}
    return [s.name for s in manifest.inputs if s.name in shared and manifest.holds_ids(s)]
