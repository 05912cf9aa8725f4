"""Load a base model, and give it an adapter."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict, load_peft_weights
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from transformers.integrations.deepspeed import deepspeed_config, is_deepspeed_zero3_enabled
from transformers.utils import logging as transformers_logging

from ..data.errors import UserError
from .attention import accept_plans
from .hardware import choose_device, choose_dtype, keep_freed_memory
from .head import FrozenHead
from .lora import fuse_lora_layers
from .settings import LoraSettings, ModelSettings, find_adapter
from .sharing import dropout_obstacle, sharing_obstacle
from .tree_model import REFERENCE, TreeModel

logger = logging.getLogger(__name__)


def load_model(settings: ModelSettings) -> PreTrainedModel | PeftModel:
    """A model to sample from, with `settings.adapter` if there is one."""
    adapter = settings.adapter and find_adapter(settings.adapter)
    model = load_base(settings)
    return (attach_adapter(model, adapter, trainable=False) if adapter else model).eval()


def load_for_training(
    settings: ModelSettings, lora: LoraSettings | None, *, reference: bool = False, share_prefixes: bool = True
) -> TreeModel:
    """Continue `settings.adapter`, or start a new one. `reference` keeps a frozen copy of the starting point."""
    adapter = settings.adapter and find_adapter(settings.adapter)
    if adapter and lora:
        _refuse_other_shape(adapter, lora)
    # Loading may draw random numbers, and a new adapter must start the same however its base was loaded.
    with torch.random.fork_rng(devices=[]):
        base = load_base(settings)
    if adapter:
        model = attach_adapter(base, adapter, trainable=True, dropout=lora.lora_dropout if lora else 0.0)
        if reference:
            model.add_adapter(REFERENCE, deepcopy(model.peft_config["default"]))
            model.load_adapter(adapter, REFERENCE, torch_device="cpu")
            model.set_adapter("default")
    else:
        model = _with_new_adapter(base, _lora_config(None, lora))
    return as_tree_model(model, share_prefixes)


def outline_for_training(config: Any, settings: ModelSettings, lora: LoraSettings | None, *, reference: bool) -> Any:
    """The shapes of what `load_for_training` would give, on the meta device and never quantised."""
    adapter = settings.adapter and find_adapter(settings.adapter)
    if adapter and lora:
        _refuse_other_shape(adapter, lora)
    shape = _lora_config(adapter, lora)
    shape.inference_mode = False
    dtype = choose_dtype(choose_device(settings.device), settings.dtype)
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=settings.trust_remote_code)
        model = _with_new_adapter(base, shape)
        if adapter and reference:
            model.add_adapter(REFERENCE, shape)
            model.set_adapter("default")
    return model


def trains_embeddings(adapter: str | None, lora: LoraSettings | None) -> bool:
    """Or the LM head. An adapter that an earlier stage has yet to write will have that stage's shape."""
    try:
        config = _lora_config(adapter and find_adapter(adapter), lora)
    except UserError:
        return False
    targets = config.target_modules
    names = [*([targets] if isinstance(targets, str) else targets or ()), *(config.modules_to_save or ())]
    return any("embed" in name or "lm_head" in name for name in names)


def as_tree_model(peft_model: Any, share_prefixes: bool = True) -> TreeModel:
    base = peft_model.get_base_model()
    fuse_lora_layers(base)
    head = base.get_output_embeddings()
    if type(head) is nn.Linear and not any(weight.requires_grad for weight in head.parameters()):
        head.__class__ = FrozenHead
    peft_model.__class__ = TreeModel
    if share_prefixes:
        if obstacle := sharing_obstacle(base) or dropout_obstacle(base):
            logger.warning(f"Training this model without shared prefixes, which is slower: {obstacle}.")
        else:
            accept_plans(base)
            peft_model.shares_prefixes = True
    return peft_model


def load_base(settings: ModelSettings) -> PreTrainedModel:
    device = choose_device(settings.device)
    dtype = choose_dtype(device, settings.dtype)
    if device.type == "cpu":
        keep_freed_memory()
    options: dict[str, Any] = {"device_map": {"": device}}
    if is_deepspeed_zero3_enabled():
        # This copy of the config only shards the weights as they load, in float32 unless told otherwise.
        sharding: Any = deepspeed_config()
        options, sharding["bf16"] = {}, {"enabled": dtype == torch.bfloat16}
    if settings.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    transformers_logging.disable_progress_bar()
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=dtype, trust_remote_code=settings.trust_remote_code, **options
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"Cannot load the model '{settings.model}': {error}") from None
    if getattr(model.config, "attn_logit_softcapping", None):
        # SDPA silently leaves the soft cap out.
        model.set_attn_implementation("eager")
    return model


def attach_adapter(base: PreTrainedModel, adapter: str, *, trainable: bool, dropout: float = 0.0) -> PeftModel:
    """PEFT only warns when an adapter's weights find no layer, and such an adapter does nothing."""
    misfit = f"The adapter {adapter} does not fit the model {base.name_or_path}"
    config = _read_config(adapter)
    # Adapters from other trainers often have dropout, which would put noise into DPO's and GRPO's ratios.
    config.task_type, config.lora_dropout = "CAUSAL_LM", dropout
    try:
        model = PeftModel.from_pretrained(base, adapter, is_trainable=trainable, config=config, torch_device="cpu")
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read the adapter {adapter}: {error}") from None
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{misfit}: {str(error)[:400]}") from None
    stored = {name for name in load_peft_weights(adapter, device="cpu") if "lora_" in name}
    expected = {name for name in get_peft_model_state_dict(model, save_embedding_layers=False) if "lora_" in name}
    if stray := sorted(stored ^ expected):
        raise UserError(f"{misfit}: {len(stray)} weights are on one side only, such as {stray[0]}.")
    fuse_lora_layers(model)
    return model


def gathered(weights: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """Inside it, weights that ZeRO-3 has sharded are whole. Every rank must enter."""
    if sharded := [weight for weight in weights if hasattr(weight, "ds_id")]:
        from deepspeed.runtime.zero import GatheredParameters

        return GatheredParameters(sharded)
    return nullcontext()


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Whole copies, on the CPU. Every rank must call it."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    with gathered(trained.values()):
        return {name: weight.detach().to("cpu", copy=True) for name, weight in trained.items()}


def save_adapter(model: PeftModel, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
    """Write the trained adapter as plain PEFT, without the reference."""
    model.save_pretrained(str(folder), selected_adapters=["default"], state_dict=weights, save_embedding_layers=False)


def _lora_config(adapter: str | None, lora: LoraSettings | None) -> LoraConfig:
    if adapter:
        return _read_config(adapter)
    return LoraConfig(task_type="CAUSAL_LM", **(lora or LoraSettings.model_validate({})).model_dump())


def _with_new_adapter(base: PreTrainedModel, config: LoraConfig) -> Any:
    try:
        return get_peft_model(base, config)
    except ValueError as error:
        raise UserError(f"lora: {error}") from None


def _read_config(adapter: str) -> LoraConfig:
    try:
        config = PeftConfig.from_pretrained(adapter)
    except (OSError, ValueError) as error:
        raise UserError(f"adapter: '{adapter}' is not a run folder, a PEFT adapter or a Hub id: {error}") from None
    if not isinstance(config, LoraConfig):
        raise UserError(f"adapter: '{adapter}' is a {config.peft_type} adapter, and only LoRA is supported.")
    return config


def _refuse_other_shape(adapter: str, lora: LoraSettings) -> None:
    config = _read_config(adapter)
    for key in sorted(lora.model_fields_set - {"lora_dropout"}):
        asked, stored = getattr(lora, key), getattr(config, key)
        if key in ("target_modules", "modules_to_save"):
            # PEFT stores "all-linear" as the layers that it stood for.
            same = asked in ("all-linear", stored) or _leaf_names(asked) == _leaf_names(stored)
        else:
            same = asked == stored
        if not same:
            raise UserError(
                f"lora.{key} is {asked}, but the adapter {adapter} has {stored}. "
                "Remove `lora` to continue that adapter, or `adapter` to start a new one."
            )


def _leaf_names(modules: list[str] | None) -> set[str]:
    return {name.rpartition(".")[2] for name in modules or ()}
