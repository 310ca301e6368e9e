"""The tensors in a base's files that the merged model's class has no place for, such as `mtp.*`."""

from __future__ import annotations

from hf_safe_save.base.keys import KeyMap
from hf_safe_save.merging.base import BaseWeights


def leftovers(base: BaseWeights) -> tuple[list[str], list[str]]:
    """The keys that stay, since other programs read them, and those of the parts that the task replaced."""
    prefix = f"{base.model.base_model_prefix}."
    unsourced = [
        f".{name}" for name in base.tensors if not any(map(base.keys.keys_of, base.ties.get(name, [name])))
    ]
    # transformers may know these by an older name, and would load them over the merged tensors.
    keys = [
        key
        for name, key in base.keys.unclaimed.items()
        if not any(f".{name.removeprefix(prefix).rpartition('.')[0]}." in other for other in unsourced)
    ]
    if not keys:
        return [], []
    published = base.stored.as_published()
    if published is None:
        # Nothing tells the old head from the rest, so all goes if there is a new one.
        return ([], keys) if unsourced else (keys, [])
    replaced = set(keys) - set(KeyMap(keys, published, published.state_dict()).unclaimed.values())
    # A head goes with all that is stored under its name: BERT's files have more in `cls` than its class.
    in_use = {_top(key) for key in base.files.keys() - set(keys)}
    heads = set(map(_top, replaced)) - in_use
    replaced |= {key for key in keys if _top(key) in heads}
    return [key for key in keys if key not in replaced], [key for key in keys if key in replaced]


def _top(key: str) -> str:
    return key.partition(".")[0]
