"""Sound adapters from stock PEFT, and ways to damage them. No code of the package is used to do it."""

import hashlib
import json
from operator import methodcaller
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_safe_save.storage.hashing import files_in
from support.stock_methods import as_if_trained

WEIGHTS, PICKLED, CONFIG = "adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"
PREFIX = "base_model.model."
Q0 = PREFIX + "model.layers.0.self_attn.q_proj"


def lora_model(base, *, trained=True, vocabulary=None, auto=transformers.AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    model = auto.from_pretrained(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    config = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"], **config}
    model = peft.get_peft_model(model, peft.LoraConfig(**config))
    return (as_if_trained(model) if trained else model).eval()


def save_lora(base, folder, **options):
    lora_model(base, **options).save_pretrained(folder)
    return Path(folder)


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, WEIGHTS)).items()}


def rewrite(folder, change):
    """`change` gets the tensors, and changes them in place or returns others."""
    tensors = tensors_in(folder)
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / WEIGHTS, {"format": "pt"})


def each_tensor(change):
    return lambda folder: rewrite(folder, lambda tensors: {k: change(k, v) for k, v in tensors.items()})


def each_key(change):
    return lambda folder: rewrite(folder, lambda tensors: {change(k): v for k, v in tensors.items()})


def without(text):
    return lambda folder: rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if text not in k})


def in_bytes(change, name=WEIGHTS):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def zero_the_end(folder):
    """As a crash leaves a file whose size was set before its bytes were written."""
    in_bytes(lambda data: data[:-1200] + bytes(1200))(folder)


def edit_config(folder, **fields):
    (folder / CONFIG).write_text(
        json.dumps({**json.loads((folder / CONFIG).read_text()), **fields}, indent=2)
    )


def as_pickle(folder, value=None, **options):
    torch.save(tensors_in(folder) if value is None else value, folder / PICKLED, **options)
    (folder / WEIGHTS).unlink()


def flip_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def write_state(folder, step, rate=None):
    log = [] if rate is None else [{"step": step, "learning_rate": rate, "grad_norm": 1.0}]
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))


def add_digests(folder, **fields):
    """Writes the file again as a protected save would have."""
    from hf_safe_save.formats import digests, safetensors
    from hf_safe_save.formats.tensors import adapter_digest
    from hf_safe_save.storage import atomic

    infos = tuple(safetensors.read_digests(folder / WEIGHTS).tensors)
    data = {k: v.reshape(-1).view(torch.uint8).numpy().tobytes() for k, v in tensors_in(folder).items()}
    config = digests.arithmetic_fields(json.loads((folder / CONFIG).read_text()))
    with atomic.Transaction() as transaction:
        safetensors.stage_weights(
            transaction, folder / WEIGHTS, digests.DigestRecord(infos, config, **fields), data
        )
        transaction.commit()
    return adapter_digest(infos)


def add_seal(folder, digest, state="complete", inside="."):
    from hf_safe_save.formats import seal

    adapters = (seal.SealedAdapter("default", inside, digest, digest),)
    files = {name: (folder / name).stat().st_size for name in files_in(folder)}
    seal.write_seal(folder, seal.Seal(state, 2, "run", 1, 1, "single", {}, adapters, files))


def snapshot(folder):
    """Changes if anything under `folder` is written, added or removed."""
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and hashlib.sha1(path.read_bytes()).digest())
        for path in [folder, *folder.rglob("*")]
    }


def codes(report, severity="error"):
    return {str(finding.code) for finding in report.findings if finding.severity == severity}


def told(report):
    return "\n".join(map(str, report.findings))


def assert_clean(report):
    assert not codes(report) | codes(report, "warning"), told(report)


def assert_same_tensors(folder, expected):
    found = tensors_in(folder)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name], tensor), name


def _mixed(key):
    return key.replace(PREFIX, "") if ".layers.0." in key else key


WRONG_KEYS = {
    **{
        f"{word} {where}": each_key(methodcaller("replace", old, new.format(word), 1))
        for word in (
            "_orig_mod",
            "module",
            "_fsdp_wrapped_module",
            "_checkpoint_wrapped_module",
            "pretrained_model",
        )
        for where, old, new in (
            ("in front", PREFIX, "{}." + PREFIX),
            ("in the prefix", PREFIX, "base_model.{}.model."),
            ("after the prefix", PREFIX, PREFIX + "{}."),
            ("in a layer", ".self_attn.", ".{}.self_attn."),
        )
    },
    "a user's wrapper": each_key(lambda key: "module.policy.llm." + key),
    "several wrappers": each_key(lambda key: "module._orig_mod.pretrained_model." + key),
    "default left in": each_key(lambda key: key.replace(".weight", ".default.weight")),
    "another name left in": each_key(lambda key: key.replace(".weight", ".policy.weight")),
    "prefix doubled": each_key(lambda key: PREFIX + key),
    "prefix swapped": each_key(lambda key: key.replace(PREFIX, "model.base_model.")),
    "prefix after model": each_key(lambda key: "model." + key),
    "prefix missing": each_key(lambda key: key.removeprefix(PREFIX)),
    "two conventions": each_key(_mixed),
    "each tensor twice": lambda folder: rewrite(
        folder, lambda t: t | {"module." + k: v for k, v in t.items()}
    ),
}


def _in_text(change):
    return in_bytes(lambda data: change(data.decode()), CONFIG)


# With the cause that the finding must name.
UNREADABLE_CONFIGS = {
    "BOM": _in_text(lambda text: text.encode("utf-8-sig")),
    "UTF-16": _in_text(lambda text: text.encode("utf-16")),
    "trailing comma": _in_text(lambda text: (text.rstrip()[:-1].rstrip() + ",\n}").encode()),
    "comments": _in_text(lambda text: text.replace("{", "{ // mine", 1).encode()),
    "as Python does": _in_text(lambda text: text.replace(": false", ": False").encode()),
}
