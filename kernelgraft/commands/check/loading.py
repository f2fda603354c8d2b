"""From a hub name, a folder or a config file to a model without weights, and to a small copy of it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from ...graft.classes import upstream_class
from ...graft.libraries.configs import shrunken_config, small_model
from .sizes import size_errors


class BadModel(Exception):
    """The model cannot be read or is not supported. The message is for the user."""


def read_config(name: str) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").exists():
        is_adapter = (path / "adapter_config.json").exists()
        raise BadModel(
            f"{name} has no config.json{'; it is an adapter, so give its base model' * is_adapter}"
        )
    if not path.exists() and (name.startswith((".", "~")) or path.is_absolute() or path.suffix == ".json"):
        raise BadModel(f"there is no file or folder {name}")
    try:
        config = AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
        text = config.get_text_config()
    except Exception as error:
        raise BadModel(f"cannot read the config of {name}: {type(error).__name__}: {error}") from error
    if not isinstance(text, transformers.PreTrainedConfig):
        raise BadModel(f"the text config in {name} is none that a {config.model_type} model takes: {text!r}")
    return config


def _model_class(config: Any) -> Any:
    """The class that the config names, or else the type's language model."""
    names = [] if config.architectures is None else config.architectures
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise BadModel(f"the config's architectures must be a list of class names, but is {names!r}")
    for name in names:
        named = getattr(transformers, name, None)
        if (
            isinstance(named, type)
            and issubclass(named, PreTrainedModel)
            and named.config_class is type(config)
        ):
            return named
    for auto in (AutoModelForImageTextToText, AutoModelForCausalLM, transformers.AutoModel):
        if type(config) in auto._model_mapping:
            return auto._model_mapping[type(config)]
    raise BadModel(f"Transformers has no model for a config of type {config.model_type!r}")


def empty_model(config: Any) -> PreTrainedModel:
    """The model on `meta`."""
    text, cls = config.get_text_config(), _model_class(config)
    # Nemotron's config documents this default, but its attention does not apply it.
    if getattr(text, "num_key_value_heads", 1) is None:
        text.num_key_value_heads = text.num_attention_heads
    if found := "; ".join(size_errors(text)):
        raise BadModel(f"no model can run with this config: {found}")
    try:
        with torch.device("meta"):
            return cls._from_config(config)
    except Exception as error:
        raise BadModel(
            f"Transformers cannot build {cls.__name__} from this config: {type(error).__name__}: {error}"
        ) from error


def shrunken_copy(model: Any) -> nn.Module:
    return small_model(upstream_class(model), shrunken_config(model.config))
