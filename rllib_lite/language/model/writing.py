"""Writing a checkpoint as a folder that transformers and vLLM load, a few blocks at a time.

The base model stays mapped from its files, and only gives names and frozen weights. So a model can
be written that would not fit in memory.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor

from rllib_lite.config.sections.language import LanguageConfig
from rllib_lite.language.model.assembly import assemble, check_base, frozen_dtype
from rllib_lite.storage.checkpoints import State, section

_FILE_BYTES = 2**31
"""A file is closed after the block with which it passes this size."""
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def export_model(config: LanguageConfig, state: State, folder: Path, *, merged: bool) -> None:
    """Write the policy of `state` and its tokenizer: as a whole model, or else only its adapter."""
    assembled = assemble(config, state.spec, dtype=None)
    check_base(assembled.base, config, state.spec)
    model = assembled.model
    weights = section(state.weights, "model")
    dtype = frozen_dtype(config, state.spec, "cpu")
    if not assembled.lora:
        write_model(model, weights.__getitem__, dtype, folder)
    else:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.detach().copy_(weights[name])
        if merged:
            merger = _Merger(model, dtype)
            write_model(merger.base_model, merger.weight, dtype, folder)
        else:
            model.save_pretrained(folder, save_embedding_layers=False)
    assembled.tokenizer.save_pretrained(folder)
    share_weights(folder, like=folder / "tokenizer_config.json")


def write_model(
    model: Any, weight_of: Callable[[str], Tensor], dtype: torch.dtype, folder: Path
) -> None:
    """Write `model` into `folder`, with `weight_of(name)` as `dtype` in each parameter's place."""
    parameters = dict(model.named_parameters())
    tied_or_not = dict(model.named_parameters(remove_duplicate=False))
    buffers = {name: value for name, value in model.state_dict().items() if name not in tied_or_not}
    del tied_or_not
    sizes = {name: tensor.numel() * dtype.itemsize for name, tensor in parameters.items()}
    files: list[Path] = []
    for names in _groups(sizes):
        tensors = {name: weight_of(name).to(dtype) for name in names}
        # It also gives each tensor the name and the form that it has in the model's own files.
        model.save_pretrained(folder, state_dict=tensors | buffers)
        files.append((folder / _WEIGHTS).rename(folder / f"{len(files)}.part"))
        tensors = {}
        buffers = {}
    _name_files(files, sum(sizes.values()))

    settings = model.config
    for part in (settings, settings.get_text_config()):
        part.dtype = dtype
    settings.save_pretrained(folder)


def share_weights(folder: Path, like: Path) -> None:
    """Let whoever may read the file `like` read the weights, which safetensors makes private."""
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(like, weights)


def _groups(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The names of each file's parameters. A block's stay together, since some are stored fused."""
    group: list[str] = []
    size = 0
    for name in sizes:
        if size >= _FILE_BYTES and _block_of(name) != _block_of(group[-1]):
            yield group
            group = []
            size = 0
        group.append(name)
        size += sizes[name]
    yield group


def _block_of(name: str) -> str:
    """`model.layers.3` for a parameter of that block. Any other parameter stands for itself."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block[0] if block else name


def _name_files(files: list[Path], total_bytes: int) -> None:
    """Give the `files` of a model the names that transformers looks for, and an index if needed."""
    folder = files[0].parent
    if len(files) == 1:
        files[0].rename(folder / _WEIGHTS)
        return
    file_of_tensor: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        path = file.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        with safetensors.safe_open(path, "pt") as stored:
            file_of_tensor |= dict.fromkeys(stored.offset_keys(), path.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of_tensor}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))


class _Merger:
    """Gives each weight of a PEFT `model` once, with its adapter merged in, as `dtype`."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._adapters_of: dict[Tensor, list[Any]] = {}
        for name, module in list(model.named_modules()):
            if isinstance(module, ModulesToSaveWrapper):  # A whole layer that was trained.
                model.set_submodule(name, module.modules_to_save[module.active_adapters[0]])
            elif isinstance(module, BaseTunerLayer):
                for parameter in module.get_base_layer().parameters():
                    self._adapters_of.setdefault(parameter, []).append(module)
        # The adapters' layers are taken out, but still know the layers that they belong to.
        self.base_model = model.unload()
        embeddings = self.base_model.get_input_embeddings().weight
        if embeddings is not self.base_model.get_output_embeddings().weight:
            self.base_model.config.tie_word_embeddings = False

    def weight(self, name: str) -> Tensor:
        """The merged weight of this name. The model gives it up, so that it can be freed."""
        parameter = self.base_model.get_parameter(name)
        for adapter in self._adapters_of.get(parameter, ()):
            if not adapter.merged:
                adapter.get_base_layer().to(self._dtype)
                adapter.merge()
        weight = parameter.data
        parameter.data = weight.new_empty(0)
        return weight
