"""Every key that LLaMA-Factory knows, and what becomes of one that no rule has used."""

from wenxin_appzoo.common.config.block import Block, Findings
from wenxin_appzoo.dialects import wenxin
from wenxin_appzoo.dialects.flat import account_for_the_rest, take_keys
from wenxin_appzoo.dialects.keys import Keys
from wenxin_appzoo.dialects.loggers import SWANLAB_KEYS

LORA_KEYS = """lora_rank lora_alpha lora_dropout lora_target additional_target use_rslora use_dora
    loraplus_lr_ratio create_new_adapter"""
DPO_KEYS = "pref_loss pref_beta pref_ftx dpo_label_smoothing simpo_gamma"
CHAT_KEYS = "template default_system enable_thinking preserve_thinking tool_format"
KTO_KEYS = {"kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight"}
QUANTIZATION_KEYS = "quantization_bit quantization_method quantization_type"

# Each has a rule under some verb.
_RULED = f"""{LORA_KEYS} {DPO_KEYS} {CHAT_KEYS} {QUANTIZATION_KEYS} {SWANLAB_KEYS}
    stage finetuning_type model_name_or_path model_revision adapter_name_or_path adapter_folder
    train_from_scratch add_tokens add_special_tokens moe_aux_loss_coef freeze_vision_tower
    image_min_pixels image_max_pixels
    dataset eval_dataset dataset_dir media_dir cutoff_len max_samples val_size mix_strategy
    interleave_probs packing neat_packing train_on_prompt mask_history disable_shuffling
    per_device_train_batch_size per_device_eval_batch_size
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm optim
    do_train do_eval seed use_cpu bf16 fp16 pure_bf16 disable_gradient_checkpointing deepspeed
    num_train_epochs max_steps gradient_accumulation_steps output_dir overwrite_output_dir
    resume_from_checkpoint eval_strategy evaluation_strategy eval_steps save_strategy save_steps
    save_total_limit logging_strategy logging_steps report_to run_name load_best_model_at_end
    metric_for_best_model greater_is_better early_stopping_steps ddp_timeout
    export_dir export_size export_legacy_format export_quantization_bit export_hub_model_id
    infer_dtype do_sample temperature top_p top_k max_new_tokens repetition_penalty num_beams"""

_LOSS = "the loss is plain cross-entropy. Remove the key."
_OPTIMIZER = "the optimizer is AdamW. Remove the key; for less memory, use finetuning_type lora."
_PREDICT = "train without it, and then generate and score replies with `wenxin infer`."
# The one value that each of these may have: first under every verb, and then for training.
FIXED = {
    "rope_scaling": (None, "state rope_scaling in the model's config.json."),
    "shift_attn": (False, "attention always covers the whole row. Remove the key."),
    "mixture_of_depths": (None, "every token passes through every block. Remove the key."),
    "split_special_tokens": (False, "a special token is always one token. Remove the key."),
    "new_special_tokens_config": (None, "list the tokens in add_special_tokens."),
}
FIXED_FOR_TRAINING = {
    **dict.fromkeys(("use_dft_loss", "use_asft_loss", "use_eaft_loss"), (False, _LOSS)),
    **dict.fromkeys(("use_galore", "use_apollo", "use_badam"), (False, _OPTIMIZER)),
    **dict.fromkeys(("use_adam_mini", "use_muon"), (False, _OPTIMIZER)),
    **dict.fromkeys(("do_predict", "predict_with_generate"), (False, _PREDICT)),
    "label_smoothing_factor": (0, _LOSS),
    "neftune_noise_alpha": (0, "no noise is added to the embeddings. Remove the key."),
    "ignore_pad_token_for_loss": (True, "nothing is padded. Remove the key."),
    "init_special_tokens": ("noise_init", "new tokens start alike. Remove the key."),
    "use_llama_pro": (False, "use finetuning_type lora or full, without this key."),
    "pissa_init": (False, "adapters start as plain LoRA's do. Remove the key."),
    "pissa_convert": (False, "adapters start as plain LoRA's do. Remove the key."),
    "freeze_language_model": (False, "use finetuning_type lora, without this key."),
    "pref_bco_weight": (0, "there is no BCO loss. Remove the key."),
    "ld_alpha": (None, "for less bias toward long replies, use pref_loss simpo."),
    "ref_model": (None, "the reference is the model that the run starts from. Remove the key."),
    "fp8": (False, "write model.quantization.type=fp8, with finetuning_type full."),
    "fsdp": (False, "write trainer.parallel.sharding_stage=3, which shards as FSDP does."),
    "tokenized_path": (None, "name the data in dataset; it is tokenized once, and cached."),
    "ignore_data_skip": (False, "a resumed run keeps its place in the data. Remove the key."),
    "auto_find_batch_size": (False, "`wenxin plan` finds a batch size that fits."),
    "push_to_hub": (False, "nothing is uploaded. Export the model, and upload that folder."),
}

_NO_EFFECT = {
    "no code from a model's folder is ever run": "trust_remote_code",
    "kernels are chosen by device and precision": """flash_attn use_unsloth use_unsloth_gc
        enable_liger_kernel use_liger_kernel liger_kernel_config use_v1_kernels use_kv_cache
        use_cache tf32 torch_compile torch_compile_backend torch_compile_mode""",
    "rows are tokenized before training, on all cores, and cached by their content": """streaming
        buffer_size overwrite_cache preprocessing_batch_size preprocessing_num_workers
        data_shared_file_system dataloader_num_workers dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_in_order
        dataloader_multiprocessing_context remove_unused_columns label_names use_fast_tokenizer""",
    "nothing is padded, so rows need no grouping by length": """group_by_length sortish_sampler
        train_sampling_strategy length_column_name""",
    "an epoch's last rows are always trained on": "dataloader_drop_last",
    "seed alone decides the order of the rows, and a run always repeats": (
        "data_seed full_determinism"
    ),
    "disable_gradient_checkpointing decides": """gradient_checkpointing use_reentrant_gc
        gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs""",
    "norms, logits and trained weights are always in fp32": """upcast_layernorm
        upcast_lmhead_output bf16_full_eval fp16_full_eval""",
    "the scales of quantized weights stay in fp32": "double_quantization",
    "there is one way to load weights": """low_cpu_mem_usage quantization_device_map offload_folder
        export_device""",
    "the embeddings grow whenever tokens are added": "resize_vocab",
    "the loss is always a mean over the tokens of a whole update": "average_tokens_across_devices",
    "`fleetrun` starts the ranks, and trainer.parallel lays them out": """ddp_backend
        ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        local_rank accelerator_config parallelism_config ray_num_workers ray_init_kwargs
        ray_run_name ray_storage_path resources_per_worker placement_strategy master_addr
        master_port use_mca use_hyper_parallel hyper_parallel_args torch_empty_cache_steps""",
    "checkpoints have one format, and always hold all that resuming needs": """save_only_model
        save_safetensors save_on_each_node enable_jit_checkpoint
        restore_callback_states_from_checkpoint""",
    "report.html in output_dir always has the curves": "plot_loss",
    "metrics go to metrics.jsonl and events/ in output_dir": """logging_dir project
        logging_first_step logging_nan_inf_filter log_on_each_node log_level log_level_replica
        skip_memory_metrics include_num_input_tokens_seen include_tokens_per_second debug
        include_effective_tokens_per_second print_param_status trackio_space_id""",
    "SwanLab takes its key from SWANLAB_API_KEY, or from `swanlab login`": "swanlab_api_key",
    "no message is sent to Lark": "swanlab_lark_webhook_url swanlab_lark_secret",
    "a progress bar shows only on a terminal": "disable_tqdm",
    "there is no PyTorch to profile": """enable_torch_profiler profiler_output_dir profiler_repeat
        profiler_wait_steps profiler_warmup_steps profiler_active_steps profiler_record_shapes
        profiler_profile_memory profiler_with_stack profile_modules""",
    "evaluation gives the task's own metrics, over all of its datasets together": """eval_num_beams
        eval_on_each_dataset compute_accuracy prediction_loss_only eval_accumulation_steps
        eval_do_concat_batches eval_use_gather_object include_for_metrics batch_eval_metrics
        generation_max_length generation_num_beams generation_config""",
    "eval_strategy alone says when to evaluate": "eval_on_start eval_delay",
    "a hub's client takes its cache and token from the environment, as in HF_HOME and HF_TOKEN": (
        "cache_dir hf_hub_token ms_hub_token om_hub_token"
    ),
    "nothing is uploaded": """hub_token hub_model_id hub_private_repo hub_strategy hub_always_push
        hub_revision""",
    "generation has one engine": """infer_backend vllm_maxlen vllm_gpu_util vllm_enforce_eager
        vllm_max_lora_rank vllm_config sglang_maxlen sglang_mem_fraction sglang_tp_size
        sglang_config sglang_lora_backend use_kt kt_weight_path""",
    "max_new_tokens bounds a reply": "max_length",
    "a reply is always shown without special tokens": "skip_special_tokens",
    "there is no beam search": "length_penalty",
    "video and audio are not read": """video_max_pixels video_min_pixels video_fps video_maxlen
        use_audio_in_video audio_sampling_rate""",
    "an image is never cropped": "image_do_pan_and_scan crop_to_patches",
    "the projector is trained whenever the language model is": "freeze_multi_modal_projector",
    "the embeddings have no adapters": "loraplus_lr_embedding",
    "it belongs to a method that is not in use": """freeze_trainable_layers freeze_extra_modules
        freeze_trainable_modules module_dropout oft_rank oft_block_size oft_target pissa_iter
        ppo_buffer_size ppo_epochs ppo_score_norm ppo_target
        ppo_whiten_rewards ref_model_adapters ref_model_quantization_bit reward_model
        reward_model_adapters reward_model_quantization_bit reward_model_type asft_alpha eaft_alpha
        galore_target galore_rank galore_update_interval galore_scale galore_proj_type
        galore_layerwise apollo_target apollo_rank apollo_update_interval apollo_scale apollo_proj
        apollo_proj_type apollo_scale_type apollo_layerwise apollo_scale_front badam_mode
        badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio badam_verbose
        badam_mask_mode optim_args optim_target_modules fsdp_config fp8_backend
        fp8_enable_fsdp_float8_all_gather export_quantization_dataset export_quantization_nsamples
        export_quantization_maxlen kt_expert_checkpoint_path kt_use_lora_experts kt_lora_expert_num
        kt_lora_expert_intermediate_size""",
}
_WITH_RULES = (*_RULED.split(), *KTO_KEYS, *FIXED, *FIXED_FOR_TRAINING)
KEYS = frozenset([*_WITH_RULES, *" ".join(_NO_EFFECT.values()).split()])


def open_keys(config: Block, findings: Findings) -> Keys:
    keys = take_keys(config, findings, kept=("enable_thinking", "default_system"))
    wenxin.translate(config, findings)
    for key, (value, message) in FIXED.items():
        keys.only(key, value, message)
    return keys


def close_keys(keys: Keys, unread: str) -> None:
    account_for_the_rest(keys, _NO_EFFECT, _WITH_RULES, unread)
