"""Checks whether a new version would refuse or misread what an older version's callers send."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from math import inf

from embserve.model.manifest import QUERY, Input, Manifest
from embserve.model.preprocessing import Buckets, Hash, Vocabulary
from embserve.protocol import signature
from embserve.protocol.signature import TensorForm


def why_not_alike(number: int, versions: Mapping[int, Manifest]) -> str | None:
    """Returns why one of the versions can't share its traffic with the others, or None."""
    for other in versions.keys() - {number}:
        for sender, taker in (other, number), (number, other):
            # Two rankers may use different columns of the catalog, which no request has to send.
            old, new = versions[sender], versions[taker]
            if why := breaks(old, new, unsent=_joined(old)):
                return f"version {taker} can't take version {sender}'s requests, since {why}"
    return None


def breaks(old: Manifest, new: Manifest, unsent: Collection[str] = ()) -> str | None:
    """Returns the first change that would break callers, who never send `unsent`, or None."""
    if old.query_stage is not None and new.query_stage is None:
        return "it can't search for items, because it isn't composed and scores no table"
    if old.composition and new.composition:
        if why := next(_changes_of_context(old, new), None):
            return why
        if not old.composition.query:
            return None  # Without a ranker, the version's own model is the query model.
        if not new.composition.query:
            return f"it has no ranker, so the output {old.outputs[0].name!r} is gone"
    # Format 1 versions were deployed without the check of meanings, so they are exempt from it.
    meanings = _changes_of_meaning(old, new) if new.format_version > 1 else ()
    return next(chain(_changes_of_form(old, new, unsent), meanings), None)


def _joined(manifest: Manifest) -> tuple[str, ...]:
    return manifest.composition.joined if manifest.composition else ()


def context_of(manifest: Manifest) -> list[Input]:
    """Returns the inputs that a request fills, and not the catalog. Two stages may share a name."""
    own = [spec for spec in manifest.inputs if spec.name not in _joined(manifest)]
    return [*own, *manifest.stages[QUERY].inputs] if manifest.query_stage else own


def _changes_of_context(old: Manifest, new: Manifest) -> Iterator[str]:
    # Where two stages share an input, callers have to satisfy the stricter one.
    sent = {spec.name: spec for spec in sorted(context_of(old), key=_is_required)}
    taken = {spec.name for spec in (*new.inputs, *context_of(new))}
    meanings = {(spec.name, _meaning(spec)) for spec in context_of(old)}
    yield from (f"the input {name!r} is gone" for name in sent if name not in taken)
    for spec in context_of(new):
        before = sent.get(spec.name)
        if _is_required(spec) and not (before and _is_required(before)):
            yield f"the input {spec.name!r} is now required"
        elif before and (spec.name, _meaning(spec)) not in meanings:
            yield f"the input {spec.name!r} now takes {_meaning(spec)}, not {_meaning(before)}"


def _is_required(spec: Input) -> bool:
    return not spec.optional and spec.default is None


def _changes_of_form(old: Manifest, new: Manifest, unsent: Collection[str]) -> Iterator[str]:
    before = {tensor.name: tensor for tensor in signature.inputs(old)}
    after = {tensor.name: tensor for tensor in signature.inputs(new)}
    # A vocabulary or a hash accepts both strings and whole numbers.
    any_type = {spec.name for spec in new.inputs if isinstance(spec.raw, Vocabulary | Hash)}
    for name, sent in before.items():
        if not (wanted := after.get(name)):
            if name.removesuffix(".lengths").removesuffix(".weights") not in unsent:
                yield f"the input {name!r} is gone"
        elif not (_fits(sent, wanted) and (name in any_type or _kind(sent) == _kind(wanted))):
            yield f"the input {name!r} is now {_form(wanted)}, not {_form(sent)}"
    for name, wanted in after.items():
        is_needed = not wanted.optional and name not in _joined(new)
        if is_needed and (name not in before or before[name].optional):
            yield f"the input {name!r} is now required"
    if _sparse_order(old, new) != _sparse_order(new, old):
        yield "the features are in another order, which changes the meaning of 'sparse.values'"
    given = {output.name for output in new.outputs}
    yield from (f"the output {out.name!r} is gone" for out in old.outputs if out.name not in given)


def _changes_of_meaning(old: Manifest, new: Manifest) -> Iterator[str]:
    """Assumes that every old output is still there."""
    inputs = {spec.name: spec for spec in new.inputs}
    for spec in (own for own in old.inputs if own.name in inputs):
        if (was := _meaning(spec)) != (now := _meaning(inputs[spec.name])):
            yield f"the input {spec.name!r} now takes {now}, not {was}"
        if bounds := inputs[spec.name].ids_per_row:
            fewest, most = spec.ids_per_row or (0, inf)
            if fewest < bounds[0] or (most > bounds[1] and not inputs[spec.name].length):
                yield f"the input {spec.name!r} now takes only {bounds[0]} to {bounds[1]} ids a row"
    outputs = zip(signature.outputs(old), signature.outputs(new), strict=False)
    for place, (was_out, now_out) in enumerate(outputs):
        if was_out.name != now_out.name:
            yield (
                f"the outputs are in another order: output {place} is now {now_out.name!r}, not "
                f"{was_out.name!r}, and top_k ranks by the first"
            )
        elif _kind(was_out) != _kind(now_out) or _is_single(was_out) != _is_single(now_out):
            yield f"the output {was_out.name!r} is now {_form(now_out)}, not {_form(was_out)}"
    if not (old.score and new.score) or old.score == new.score:
        return
    if old.score.output == new.score.output:
        yield f"the output {new.score.output!r} is now a {new.score.kind}, not a {old.score.kind}"
    elif old.score.output.startswith("output_"):  # A default name says only where the output is.
        yield f"the score has moved from {old.score.output!r} to {new.score.output!r}"


def _fits(sent: TensorForm, wanted: TensorForm) -> bool:
    return len(wanted.shape) == len(sent.shape) and all(
        size in (-1, given) for size, given in zip(wanted.shape, sent.shape, strict=True)
    )


def _kind(tensor: TensorForm) -> str:
    """Returns the datatype without its width, because callers may send numbers in any width."""
    return tensor.datatype.rstrip("0123456789")


def _is_single(tensor: TensorForm) -> bool:
    return all(size == 1 for size in tensor.shape[1:])


def _meaning(spec: Input) -> str:
    if isinstance(spec.raw, Buckets):
        return "numbers to be bucketed"
    return "raw values" if spec.raw else "ids or numbers as they are"


def _form(tensor: TensorForm) -> str:
    return f"{tensor.datatype} {tensor.shape}"


def _sparse_order(manifest: Manifest, other: Manifest) -> list[str]:
    shared = {spec.name for spec in other.inputs if other.holds_ids(spec)}
    return [s.name for s in manifest.inputs if s.name in shared and manifest.holds_ids(s)]
