"""Guesses a tensor's purpose from its key. The patterns follow TorchRec 1.8 and torch."""

import re

PROCESSOR = "a feature processor's position weights"
# Each of these kinds of tensor changes how a request's ids become pooled rows.
_KINDS = {
    "a managed collision (ZCH) map from ids to rows": r"managed_collision|(^|[._])(mch|zch)_",
    PROCESSOR: r"(^|\.)_?feature_processors?\.|position_weight",
    "ITEP's map from ids to pruned rows": r"_itep_module|_itp_",
    "a pruned table's index remapping": r"index_remapping",
    "a weight for each row of a table": r"(^|\.)v_W_l\.",
    "a LoRA adapter of a table": r"lora_embedding",
    "a map from ids to rows": r"(?i)remap|mapping$|(^|[._])ids?_?map|(2|_to_)(row|idx|index|id)s?$",
}
# Matches the FBGEMM metadata that TorchRec saves, except the remappings, which do move rows.
_BOOKKEEPING = re.compile(r"(^|\.)tbes\.\d+\.(?!index_remapping(s_array|_hash_table)$)")
_OPTIMIZER = re.compile(
    r"^(\w+_)?(opt_state\w*|opt(?=\.)|optim|optimizer\w*|scheduler\w*|rng)[._]"
    r"|(^|\.)(_?optim(izers?)?|fused_optimizer|criterion|loss|loss_fn)\."
    r"|\.(exp_avg\w*|momentum\d|momentum_buffer)$"
)
_COUNTER = re.compile(
    r"(^|\.)_?(num_batches_tracked|n_averaged|lr|"
    r"(global_|current_|train_|num_|n_)?(step|epoch|iter|iteration|update)s?)$"
)
_METRIC = re.compile(r"(^|[._])(metrics?|auc|auroc|acc|accuracy|loss|losses|rng)([._]|$)")
_LAYER = re.compile(r"(^|\.)(\w+_proj_)?(weight|bias|running_mean|running_var)(_[ih]h_l\w+)?$")
# These words say that something is a table or a feature, but not which.
_GENERIC = re.compile(r"t|f|tbl|tables?|embs?|embeds?|embeddings?|bags?|weight|feat|features?|ids?")


def kind_of(key: str) -> str | None:
    """Says what the tensor probably is, if it is of a kind that changes a lookup."""
    if is_bookkeeping(key) or _OPTIMIZER.search(key):
        return None
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, key)), None)


def is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.search(key))


def is_layer_weight(key: str) -> bool:
    """Whether one of torch's own layers would give a tensor this key."""
    return bool(_LAYER.search(key))


def is_training_state(key: str, elements: int) -> bool:
    """Whether the tensor belongs to an optimizer, a loss, a metric, or a counter of steps."""
    is_metric = _METRIC.search(key) and not is_layer_weight(key)
    return bool(is_metric or _OPTIMIZER.search(key) or (elements == 1 and _COUNTER.search(key)))


def words(name: str) -> tuple[str, ...]:
    """Splits `userId`, `user_id` and `user.id` alike, and `C1` into `c` and `1`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(re.findall(r"\d+|[^\W\d_]+", spaced))


def stem(name: str) -> tuple[str, ...]:
    """Returns the words that identify a table. `C1`, `t_C1` and `C1_table` give the same words.

    In a module path, only the last part with such a word counts, along with any numbers after it.
    """
    found: tuple[str, ...] = ()
    for part in reversed(name.split(".")):
        found = (*(word for word in words(part) if not _GENERIC.fullmatch(word)), *found)
        if not all(word.isdigit() for word in found):
            break
    return found or words(name.removesuffix(".weight"))


def contains(whole: tuple[str, ...], part: tuple[str, ...]) -> bool:
    return bool(part) and any(whole[i : i + len(part)] == part for i in range(len(whole)))
