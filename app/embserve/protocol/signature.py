"""The input and output tensors of a model, as its callers see them."""

from dataclasses import dataclass

from embserve.model.manifest import Manifest, RowShape


@dataclass(frozen=True)
class TensorForm:
    name: str
    datatype: str
    shape: list[int]  # The batch size, and any other size that a request chooses, is -1.
    optional: bool = False


def inputs(manifest: Manifest) -> list[TensorForm]:
    """Lists each input in its usual form, followed by its lengths and weights if it has any."""
    listed = []
    for spec in manifest.inputs:
        shape, optional = _shape(spec.shape), spec.optional or spec.default is not None
        listed.append(TensorForm(spec.name, spec.sent_as, shape, optional))
        if spec.kind == "bag":
            listed.append(TensorForm(f"{spec.name}.lengths", "INT64", shape, optional=True))
        if spec.weighted:
            listed.append(TensorForm(f"{spec.name}.weights", "FP32", shape, optional=True))
    return listed


def outputs(manifest: Manifest) -> list[TensorForm]:
    dims = {feature.name: manifest.table_of(feature).dim for feature in manifest.features}
    listed = []
    for output in manifest.outputs:
        row = (dims[output.name],) if output.shape is None else output.shape
        listed.append(TensorForm(output.name, output.datatype, _shape(row)))
    return listed


def _shape(row: RowShape | None) -> list[int]:
    return [-1, *(size if isinstance(size, int) else -1 for size in row or ())]
