"""Values that a caller could send to a model, for its metadata, its docs page and `inspect`."""

from typing import Any

from embserve.compiler.sample_values import sample_request
from embserve.model.manifest import Input, Manifest
from embserve.model.preprocessing import Buckets, Hash, Modulus, Vocabulary


def raw_examples(spec: Input, quoted: bool = True) -> list[str | int | float]:
    """Empty unless the input takes raw values. Unless `quoted`, it reveals no vocabulary entry."""
    match spec.raw:
        case Vocabulary(whole_numbers=whole_numbers) if not quoted:
            return [0 if whole_numbers else spec.name.upper()]
        case Vocabulary(examples=examples, whole_numbers=whole_numbers):
            return [int(example) if whole_numbers else example for example in examples]
        case Hash():
            return [f"{spec.name}-{number}" for number in range(1, 4)]
        case Modulus():
            return [17, 2**40 + 1, 2**62]
        case Buckets(boundaries=boundaries):
            return list(boundaries[:8])
    return []


def example_row(manifest: Manifest, quoted: bool = True) -> dict[str, Any]:
    """Each input's nested lists, for one row. A bag or a free size is one long."""
    row = {}
    raw = {spec.name: raw_examples(spec, quoted) for spec in manifest.inputs}
    for name, tensor in sample_request(manifest, rows=1, length=1).items():
        row[name] = _filled(tensor[0].tolist(), raw.get(name, []))
    return row


def _filled(value: Any, examples: list[Any]) -> Any:
    if isinstance(value, list):
        return [_filled(item, examples) for item in value]
    if examples:
        return examples[0]
    return round(value, 2) if isinstance(value, float) else value
