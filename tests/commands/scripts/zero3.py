"""Loads and builds models under DeepSpeed's `zero.Init`, which wraps every `__init__` too, and unwraps it."""

import sys

import deepspeed
import transformers
from transformers.integrations import HfDeepSpeedConfig

deepspeed.init_distributed("gloo")
settings = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}, "train_batch_size": 1})
auto, folder = transformers.AutoModelForCausalLM, sys.argv[1]
config = transformers.AutoConfig.from_pretrained(folder)
for model in (auto.from_pretrained(folder), auto.from_config(config), auto.from_config(config)):
    print("sharded", all(hasattr(weight, "ds_id") for weight in model.parameters()), end=", ")
    print("swapped", *(entry.kernel for entry in sys.modules["kernelgraft"].report(model).swapped))
