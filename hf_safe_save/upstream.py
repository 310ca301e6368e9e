"""Every private or undocumented name of another library that this package relies on. It imports none.

tests/project/test_upstream.py looks each name up in the installed libraries, and fails when the package uses
a private name that is not here. After an upgrade, that test says what has moved, and a search for the name
finds the code to mend.
"""

from __future__ import annotations

from typing import NamedTuple


class Names(NamedTuple):
    """Names that one class, function or module of another library defines, or sets on objects."""

    # A dotted path, which begins with the library.
    owner: str
    # Separated by spaces.
    names: str
    # Of the library's releases in stacks/, those that have the names. Empty for all.
    releases: str = ""


# The guard is not installed on a Trainer that lacks one of these methods.
GUARD_NEEDS = (
    "train", "save_model", "_save", "_save_checkpoint", "_get_output_dir", "_push_from_checkpoint",
    "_load_from_checkpoint", "_load_best_model", "_load_optimizer_and_scheduler", "get_batch_samples",
)  # fmt: skip

_FSDP = "torch.distributed.fsdp"
_FSDP2 = f"{_FSDP}._fully_shard"
_LOADING = "transformers.core_model_loading"
_ZERO = "deepspeed.runtime.zero"

# fmt: off
RELIED_ON = (
    Names("torch.nn.Module", "_parameters _buffers _modules _non_persistent_buffers_set"),
    Names("torch.nn.Module", "_compiled_call_impl _load_state_dict_post_hooks"),
    Names("torch.nn.Module", "_state_dict_hooks _state_dict_pre_hooks _version"),
    Names("torch", "_foreach_norm"),
    Names("fsspec.asyn.AsyncFileSystem", "_put_file"),
    Names("torch.nn.Module", "_register_load_state_dict_pre_hook"),
    Names("torch.amp.GradScaler", "_growth_tracker"),
    Names("torch.distributed.distributed_c10d", "_get_default_store"),
    Names("torch.distributed.PrefixStore", "underlying_store"),
    # What wrappers put into keys, and what torch.save puts into pickles.
    Names("torch._dynamo.OptimizedModule", "_orig_mod"),
    Names("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "_checkpoint_wrapped_module"),
    Names("torch.nn.modules.module", "_extra_state"),
    Names("torch._utils", "_rebuild_tensor _rebuild_parameter"),
    Names("torch._tensor", "_rebuild_from_type_v2"),
    Names("torch.distributed.checkpoint.state_dict", "_gather_state_dict"),
    Names("torch.distributed.checkpoint.filesystem", "fs sync_files create_stream rename"),
    # FSDP1.
    Names(f"{_FSDP}.FullyShardedDataParallel", "_fsdp_wrapped_module _handle"),
    Names(f"{_FSDP}.fully_sharded_data_parallel", "_flat_param"),
    Names(f"{_FSDP}._runtime_utils", "_reshard"),
    Names(f"{_FSDP}._flat_param.FlatParamHandle", "is_sharded"),
    Names(f"{_FSDP}._common_utils", "_fsdp_flattened"),
    Names(f"{_FSDP}._flat_param.FlatParamHandle", "flat_param process_group uses_sharded_strategy"),
    Names(f"{_FSDP}._flat_param.FlatParamHandle", "_training_state"),
    Names(f"{_FSDP}.FlatParameter", "_params _param_infos _shared_param_infos _local_shard"),
    Names(f"{_FSDP}.FlatParameter", "_shapes _numels _numels_with_padding _is_padding_mask"),
    Names(f"{_FSDP}.FlatParameter", "_contiguities _strides", ">=2.13"),
    Names(f"{_FSDP}._flat_param.SharedParamInfo", "module param_name prim_module prim_param_name"),
    # FSDP2 and tensor parallelism.
    Names("torch.distributed._tensor.DTensor", "_local_tensor _spec"),
    Names("torch.distributed._tensor.Shard", "_split_tensor"),
    Names(f"{_FSDP}.FSDPModule", "_get_fsdp_state", ">=2.13"),
    Names(f"{_FSDP2}._fsdp_state.FSDPState", "_fsdp_param_group _fsdp_param_groups", ">=2.13"),
    Names(f"{_FSDP2}._fsdp_param_group.FSDPParamGroup", "fsdp_params is_sharded", ">=2.13"),
    Names(f"{_FSDP2}._fsdp_param.FSDPParam", "_module_info sharded_param", ">=2.13"),
    Names(f"{_FSDP2}._fsdp_param.ParamModuleInfo", "shared_modules shared_param_names", ">=2.13"),

    Names("transformers.Trainer", " ".join(GUARD_NEEDS)),
    Names("transformers.Trainer", "_inner_training_loop _load_rng_state"),
    Names("transformers.Trainer", "_save_optimizer_and_scheduler _save_rng_state"),
    Names("transformers.integrations.integration_utils", "_log_model _log_artifacts"),
    Names("transformers.integrations.integration_utils", "_should_upload_checkpoint"),
    Names("transformers.Trainer", "_trial _train_batch_size callback_handler"),
    Names("transformers.Trainer", "is_deepspeed_enabled is_fsdp_enabled"),
    Names("transformers.Trainer", "_load_scaler", ">=4.56"),
    Names("transformers.Trainer", "_rotate_checkpoints", "<5"),
    Names("transformers.Trainer.save_model", "_internal_call"),
    Names("transformers.trainer", "deepspeed_load_checkpoint"),
    Names("transformers.trainer", "upload_folder", "<=5.6"),
    Names("transformers.trainer_callback.CallbackHandler", "call_event"),
    Names("transformers.trainer_jit_checkpoint.JITCheckpointCallback", "jit_manager", ">=5"),
    Names("transformers.trainer_jit_checkpoint.CheckpointManager", "is_checkpoint_requested", ">=5"),
    Names("transformers.PretrainedConfig", "_name_or_path _attn_implementation"),
    Names("transformers.PretrainedConfig", "_commit_hash", "<=5.6"),
    Names("transformers.PreTrainedModel", "_keys_to_ignore_on_load_missing _keys_to_ignore_on_save"),
    Names("transformers.PreTrainedModel", "_hf_peft_config_loaded _init_weights"),
    Names("transformers.PreTrainedModel", "_keep_in_fp32_modules _tied_weights_keys"),
    Names("transformers.GenerationConfig", "_from_model_config"),
    Names("transformers.PreTrainedModel.from_pretrained", "_pre_quantization_dtype", "==4.46.*"),
    Names("transformers.quantizers.HfQuantizer", "preprocess_model"),
    Names("transformers.PreTrainedModel", "_checkpoint_conversion_mapping", "==4.56.*"),
    Names("transformers.PreTrainedModel", "is_distributed_loading_by_transformers", ">5.6"),
    Names(_LOADING, "_weight_conversions", ">=5"),
    Names(f"{_LOADING}.WeightConverter", "operations source_patterns target_patterns", ">=5"),
    Names(f"{_LOADING}.WeightConverter", "rename_source_key add_tensor convert", ">=5"),
    Names("transformers.conversion_mapping", "get_checkpoint_conversion_mapping", ">=5"),
    Names("transformers.conversion_mapping", "get_model_conversion_mapping", ">=5"),
    Names(_LOADING, "revert_weight_conversion", ">=5"),
    Names(f"{_LOADING}.WeightTransform", "was_used", ">5.6"),
    Names("transformers.integrations.deepspeed", "_hf_deepspeed_config_weak_ref"),

    Names("peft.PeftModel", "_peft_config"),
    Names("peft.utils.save_and_load", "_gather_state_dict_for_save", ">=0.22"),
    Names("peft.LoraConfig", "_custom_modules"),
    Names("peft.config.PeftConfigMixin", "_peft_version_missing", ">=0.22"),
    Names("peft.tuners.lora.layer.ParamWrapper", "parameter_name num_experts get_param", ">=0.17"),
    Names("peft.tuners.lora.layer.ParamWrapper", "_did_swap_in_out_features", ">=0.19"),
    Names("peft.AdaptionPromptModel", "_cached_adapters"),
    Names("peft.AdaptionPromptModel", "_temporarily_active", ">=0.22"),
    Names("peft.tuners.tuners_utils.BaseTunerLayer", "adapter_layer_names _disable_adapters"),
    Names("peft.tuners.lora.model", "_tp_info", ">=0.22"),

    Names("accelerate.hooks.add_hook_to_module", "_hf_hook _old_forward"),
    Names("accelerate.data_loader.DataLoaderShard", "base_dataloader skip_batches end_of_dataloader"),
    Names("accelerate.data_loader.DataLoaderDispatcher", "skip_batches split_batches"),
    Names("accelerate.data_loader.IterableDatasetShard", "dataset"),
    Names("transformers.trainer", "skip_first_batches"),
    Names("datasets.IterableDataset", "_ex_iterable"),
    Names("torch.utils.data.DataLoader", "_iterator"),
    Names("transformers.DataCollatorForLanguageModeling", "_generator_pid", ">5.6"),
    Names("accelerate.hooks.AlignDevicesHook", "weights_map"),
    Names("accelerate.Accelerator", "_original_forward"),

    # What ZeRO-3 sets on parameters.
    Names(f"{_ZERO}.partition_parameters", "ds_tensor ds_numel ds_shape ds_status ds_process_group"),
    Names(f"{_ZERO}.partition_parameters", "ds_secondary_tensor final_location partition_numel"),
    Names(f"{_ZERO}.partition_parameters", "ds_active_sub_modules ds_persist"),
    Names(f"{_ZERO}.parameter_offload", "ds_inflight_param_registry"),
    Names(f"{_ZERO}.utils", "ds_quant_scale", ">=0.20"),
    Names(f"{_ZERO}.partition_parameters", "ds_quant_scale", "<0.20"),
    Names(f"{_ZERO}.mics", "comm", "<0.20"),
    Names(f"{_ZERO}.mics_utils", "param_shard_group", "<0.20"),
    # Where each optimizer keeps its fp32 copies, and the loss scale.
    Names(f"{_ZERO}.stage3", "fp16_groups fp32_partitioned_groups_flat sub_group_to_group_id"),
    Names(f"{_ZERO}.stage3", "offload_optimizer subgroup_to_device backup_optimizer swap_optimizer"),
    Names(f"{_ZERO}.stage_1_and_2", "bit16_groups bit16_groups_flat single_partition_of_fp32_groups"),
    Names(f"{_ZERO}.stage_1_and_2", "real_dp_process_group update_lp_params loss_scaler"),
    Names(f"{_ZERO}.stage_1_and_2", "zenflow torch_autocast_gradscaler", ">=0.20"),
    Names("deepspeed.runtime.bf16_optimizer", "bf16_groups bf16_groups_flat fp32_groups_flat_partition"),
    Names("deepspeed.runtime.fp16.fused_optimizer", "fp16_groups fp16_groups_flat fp32_groups_flat"),
    Names("deepspeed.runtime.fp16.fused_optimizer", "loss_scale_config", ">=0.20"),
    Names("deepspeed.runtime.fp16.unfused_optimizer", "fp16_groups fp32_groups"),
    Names("deepspeed.runtime.fp16.loss_scaler", "cur_scale cur_iter cur_hysteresis last_overflow_iter"),
    Names("deepspeed.ops.adam.DeepSpeedCPUAdam", "fp32_optimizer_states"),

    Names("trl.experimental.ppo.PPOTrainer", "policy_model", "==1.12.*"),
    Names("trl.AutoModelForCausalLMWithValueHead", "pretrained_model v_head", "<=0.24"),

    Names("llamafactory.train.tuner", "run_exp"),
    Names("llamafactory.train.tuner._training_function", "config args"),
    Names("llamafactory.train.callbacks", "FixValueHeadModelCallback PissaConvertCallback"),
    Names("llamafactory.train.ppo.trainer.CustomPPOTrainer", "ppo_train"),
    Names("llamafactory.extras.misc", "get_device_count"),
)
# fmt: on
