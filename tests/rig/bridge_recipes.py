"""Runs Bridge's own pretraining recipes, with stubs for the model hub and CUDA-only packages, but not for CUDA.

    bridge_recipes.py REGEX [Hydra overrides]  passes the first recipe whose full name matches to pretrain()
    bridge_recipes.py --all                    does so with each, in a fork of its own, unless outputs/ has its output

Both are for `trainctl check --recipe` and the index prewarm, which end the process at pretrain(). The models are far
too large to train here, so under torchrun it only says that it was launched.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import bridge_job
import cpu_shim

RECIPE = re.compile(r"^def ((?:[a-z]\w*_)?pretrain\w*_config\w*)\(", re.MULTILINE)
# These go through Bridge's own conversion. The defaults of their classes in transformers are the published models'.
CONVERTED = {"Qwen/Qwen3-30B-A3B": "Qwen3Moe", "deepseek-ai/DeepSeek-V3": "DeepseekV3"}


def import_bridge():
    warnings.filterwarnings("ignore")
    os.environ["HF_HUB_OFFLINE"] = "1"
    from torch.utils import cpp_extension

    cpp_extension.load_inline = cpu_shim.no_compiler
    cpu_shim.stand_in_for_absent_packages(
        "diffusers", "fla", "megatron.energon", "transformer_engine_torch", "webdataset"
    )
    for module in ("megatron.energon", "megatron.energon.task_encoder.base"):
        importlib.import_module(module).stateless = lambda method=None, **_: method or (lambda method: method)
    # Some model families ask for its version as they are imported, or subclass its layers.
    importlib.import_module("transformer_engine").__version__ = "2.9.0"
    layers = importlib.import_module("megatron.core.extensions.transformer_engine")
    for name in [name for name, layer in vars(layers).items() if name.startswith("TE") and not isinstance(layer, type)]:
        setattr(layers, name, type(name, (), {}))
    # Bridge 0.5.1 registers a model that this version of transformers already has.
    transformers = importlib.import_module("transformers")
    for auto in (transformers.AutoConfig, transformers.AutoModel, transformers.AutoProcessor):
        auto.register = functools.partial(auto.register, exist_ok=True)
    importlib.import_module("megatron.bridge.training.pretrain")


def stand_in_for_the_hub():
    """Replaces the hub. Unknown models get experts, since only then do the recipes ask for a GPU."""
    import transformers
    from megatron.bridge import AutoBridge
    from megatron.bridge.models.gpt_provider import GPTModelProvider

    class AnyModel:
        def to_megatron_provider(self, *args, **kwargs):
            return GPTModelProvider(
                num_layers=64, hidden_size=64, num_attention_heads=8, num_moe_experts=8, vocab_size=128
            )

        def get_model_config(self):
            return from_the_hub("Qwen/Qwen3-30B-A3B").get_model_config()

    convert = AutoBridge.from_hf_pretrained

    def from_the_hub(name, **kwargs):
        if name not in CONVERTED:
            return AnyModel()
        config = getattr(transformers, f"{CONVERTED[name]}Config")(architectures=[f"{CONVERTED[name]}ForCausalLM"])
        if cpu_shim.is_bridge_0_2():  # it is written for transformers 4
            type(config).rope_theta = config.rope_parameters["rope_theta"]
        folder = tempfile.mkdtemp(dir=".")
        config.save_pretrained(folder)
        return convert(folder)

    AutoBridge.from_hf_pretrained = from_the_hub


def recipes():
    """Lists each recipe as a module and a function. Bridge 0.2 calls many of them just `pretrain_config`."""
    root = Path(sys.modules["megatron.bridge"].__path__[0])
    files = sorted(root.glob("**/*recipes/*/**/*.py"))
    return [
        (".".join(("megatron.bridge", *file.relative_to(root).with_suffix("").parts)), name)
        for file in files
        for name in RECIPE.findall(file.read_text())
    ]


def train(module, name, overrides):
    from megatron.bridge.training.pretrain import pretrain

    recipe = getattr(importlib.import_module(module), name)
    precision = inspect.signature(recipe).parameters.get("mixed_precision_recipe")
    config = recipe("bf16_with_mxfp8_mixed") if precision and precision.default is precision.empty else recipe()
    pretrain(bridge_job.with_overrides(config, overrides) if overrides else config, None)


def try_all():
    """Forks once for each recipe. Each child returns to the caller, as a run of that one recipe would."""
    Path("outputs").mkdir(exist_ok=True)
    importlib.import_module("megatron.bridge.recipes")
    gc.freeze()  # or each fork would copy every page of what has been imported
    for module, name in recipes():
        output = Path(f"outputs/{module}.{name}")
        if output.exists():
            continue
        with contextlib.suppress(Exception):  # the fork meets the error again, and reports it
            importlib.import_module(module)
        with open("output", "w") as file:
            if not os.fork():
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
                return train(module, name, [])
            os.wait()
        os.rename("output", output)
    sys.exit("every recipe was tried")


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        print("launched")
        sys.exit()
    import_bridge()
    stand_in_for_the_hub()
    if sys.argv[1] == "--all":
        try_all()
    else:
        train(*next(one for one in recipes() if re.search(sys.argv[1], ".".join(one))), sys.argv[2:])
