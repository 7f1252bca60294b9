"""Every key that ERNIEKit knows, and what becomes of one that no rule has used."""

from wenxin_appzoo.dialects.flat import account_for_the_rest
from wenxin_appzoo.dialects.keys import Keys

QUANTIZED_TYPES = ("fp8", "wint8", "wint4/8", "nf4")
FP8_KEYS = """apply_hadamard hadamard_block_size apply_online_actscale_step actscale_moving_rate
    fp8_format_type quant_input_grad quant_weight_grad"""

LORA_KEYS = "lora_rank lora_alpha rslora rslora_plus lora_plus_scale"
DPO_KEYS = """beta loss_type label_smoothing simpo_gamma dpop_lambda pref_loss_ratio sft_loss_ratio
    normalize_logps reference_free"""

# Each has a rule under some verb.
_RULED = f"""{LORA_KEYS} {DPO_KEYS} {FP8_KEYS} ref_model_update_steps mask_out_eos_token
    stage model_name_or_path continue_training fine_tuning lora_path
    train_dataset_path train_dataset_prob train_dataset_type eval_dataset_path eval_dataset_prob
    eval_dataset_type dataset_type input_dir split mix_strategy num_samples_each_epoch max_seq_len
    batch_size packing random_shuffle split_multi_turn
    learning_rate lr_scheduler_type min_lr lr_end power num_cycles decay_steps warmup_steps
    warmup_ratio weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm optim scale_loss
    layerwise_lr_decay_bound attention_probs_dropout_prob hidden_dropout_prob dropout_warmup_steps
    do_train do_eval seed device compute_type recompute num_train_epochs max_steps
    gradient_accumulation_steps output_dir overwrite_output_dir resume_from_checkpoint
    evaluation_strategy eval_steps eval_iters max_evaluate_steps save_strategy save_steps
    save_total_limit logging_strategy logging_steps load_best_model_at_end metric_for_best_model
    tensor_parallel_degree pipeline_parallel_degree pp_seg_method sharding sharding_parallel_degree
    offload_optim tensorwise_offload_optimizer use_lowprecision_moment
    report_to run_name ddp_timeout
    sequence_parallel sep_parallel_degree context_parallel_degree expert_parallel_degree moe_group
    moe_aux_loss_lambda moe_z_loss_lambda moe_orthogonal_loss_lambda moe_use_aux_free_update_coef
    text_dataset_path text_dataset_prob modality_ratio min_pixels max_pixels variable_resolution
    from_scratch lr_scheduler vit_lr_ratio visual_ld adaptive_norm_clip token_balance_loss
    max_shard_size host port max_model_len max_num_seqs quantization
    max_new_tokens min_tokens temperature top_p frequency_penalty presence_penalty
    repetition_penalty enable_thinking"""

# For training, the one value that each of these may have.
FIXED = {
    "hidden_dropout_prob": (0, "a decoder has only attention dropout. Set it to 0."),
    "num_nextn_predict_layers": (0, "multi-token prediction is not trained. Set it to 0."),
    "use_template": (True, "rows always take the chat template. For plain text, use stage PT."),
    "train_emb_only": (0, "use fine_tuning Full or LoRA."),
    "train_moe_only": (0, "use fine_tuning Full or LoRA."),
    "moe_use_aux_free": (True, "a router always adds its correction bias. Remove the key."),
    "moe_group_experts": (False, "a router picks among all its experts. Remove the key."),
    "moe_dropout_prob": (0, "a decoder has only attention dropout. Set it to 0."),
    "use_ortho_loss_callback": (False, "moe_orthogonal_loss_lambda alone adds that loss."),
    "freeze_config": ("", "use fine_tuning LoRA to leave the network frozen."),
    "skip_data_intervals": (None, "take those rows out of the data."),
    "ignore_data_skip": (False, "a resumed run keeps its place in the data. Remove the key."),
    "ignore_load_lr_and_optim": (False, "to take only weights, name them in model_name_or_path."),
    "no_cuda": (False, "write device: cpu."),
    "sft_benchmark": (False, "summary.json gives the tokens and seconds of any run."),
    "dpo_benchmark": (False, "summary.json gives the tokens and seconds of any run."),
}

_NO_EFFECT = {
    "moe_group or expert_parallel_degree places whole experts, and no token is dropped": """use_moe
        use_expert_parallel expert_tensor_parallel_degree moe_multimodal_dispatch_use_allgather
        moe_with_send_router_loss expert_max_capacity expert_min_capacity""",
    "a token always goes to the best experts of its own modality": "moe_gate moe_use_hard_gate",
    "ERNIEKit applies it to the first block's router, and no published model has one": (
        "moe_gate_lr_ratio"
    ),
    "compute_type decides": "weight_quantize_algo use_fp8",
    "Transformer Engine is not used": "fp8_force_clear_state enable_fp8_quantize_analysis",
    "an update in 16 bits is always computed a chunk at a time": "optim_shard_num",
    "the model's own files describe its vision encoder": """multimodal enable_mm vision_config
        vision_model_name_or_path rope_3d spatial_conv_size tokenizer tokenizer_name chat_template
        use_pic_id""",
    "video is not read": """video_fps video_min_frames video_max_frames video_target_frames
        video_frames_sample video_max_pixels video_min_pixels render_timestamp""",
    "rows are used as they are written, and never rearranged into new ones": """dataset_name factor
        example_from_same_task_prob pseudo_sampling_prob trigger_data_prob drop_history_with_k
        add_sys_token min_shot max_shot""",
    "it tunes ERNIEKit's own loader of images": """data_filelist data_weights same_data
        modality_interleave balanced_image_preprocess vit_second_fwd_batch_size packing_size
        sampling_wo_replacement_data_resuming use_train_part_sharding text_use_train_part_sharding
        corpus_name im_prefix_length prompt_dir serialize_output one_sample_in_one_seq
        adaptive_max_imgtoken_option adaptive_max_imgtoken_rate drop_untrainble_sample
        image_token_len image_dtype sft_shift_by_one load_args_from_api""",
    "only the wsd schedule reads it": "decay_function",
    "max_model_len bounds the images of a request": "limit_mm_per_prompt",
    "kernels are chosen by device and precision": """use_flash_attention use_mem_eff_attn
        use_flash_attn_with_mask use_sparse_flash_attn use_attn_mask_start_row_indices
        use_attn_mask_startend_row_indices fuse_linear fuse_rope fuse_softmax_mask fuse_rms_norm
        fuse_swiglu fuse_gate_detach_matmul to_static flatten_param_grads""",
    "logits are always computed only where the loss reads them": """use_sparse_head_and_loss_fn
        use_fused_head_and_loss_fn use_recompute_loss_fn loss_subbatch_seqlen
        tensor_parallel_output""",
    "model.optimization.master_dtype sets the type of weights and gradients": """fp16_opt_level
        amp_master_grad amp_custom_white_list amp_custom_black_list
        bf16_full_eval fp16_full_eval""",
    "gradient checkpointing covers whole blocks": """recompute_granularity recompute_use_reentrant
        no_recompute_layers refined_recompute offload_recompute_inputs use_recompute_mtp
        use_recompute_moe""",
    "it tunes ERNIEKit's own engine": """tensor_parallel_config pipeline_parallel_config
        sequence_parallel_config use_sp_callback fuse_sequence_parallel_allreduce
        split_inputs_sequence_dim
        sharding_parallel_config data_parallel_config virtual_pp_degree add_tail_layers
        hybrid_parallel_topo_order sharding_parallel_mesh_dimension sharding_comm_buffer_size_MB
        enable_auto_parallel split_norm_comm ddp_find_unused_parameters local_rank release_grads
        pre_alloc_memory gc_interval pp_need_data pp_need_data_degree disable_pipeline_warmup
        enable_mtp_magic_send multi_token_pred_lambda eval_accumulation_steps past_index
        remove_unused_columns label_names sharding_degree""",
    "rows are tokenized before training, so batches need no loader": """dataloader_num_workers
        distributed_dataloader dataloader_shuffle dataloader_drop_last prefetch_factor
        lazy_data_processing offline_dataset_path encode_one_turn""",
    "packs are filled in order, and never padded": """greedy_intokens buffer_size padding
        in_tokens_batching pad_to_max_seqlen""",
    "steps are counted, not estimated": "max_estimate_samples num_of_gpus",
    "checkpoints have one format, and always hold all that resuming needs": """unified_checkpoint
        unified_checkpoint_config disable_ckpt_quant ckpt_quant_stage use_async_save
        ignore_save_lr_and_optim save_on_each_node save_sharded_model load_sharded_model
        load_sharded_model_remap_parameter_name save_sharding_stage1_model_include_freeze_params
        force_reshard_pp reshard_save_then_exit auto_parallel_resume_form_hybrid_parallel
        ordered_save_group_size output_signal_dir save_tokenizer save_rng_states save_to_hf
        enable_zero_cost_checkpoint zcc_workers_num zcc_pipeline_hooks_capacity_usage
        zcc_save_ema_coef zcc_ema_interval flash_device_save_steps pdc_download_ckpt
        pdc_download_timeout""",
    "metrics go to metrics.jsonl and events/ in output_dir": """logging_dir
        logging_first_step log_on_each_node metrics_output_path
        prediction_loss_only skip_memory_metrics skip_profile_timer count_trained_tokens
        record_optimizer_stat enable_global_training_logs global_logging_interval
        log_global_grad_norm""",
    "W&B takes these from WANDB_API_KEY and HTTPS_PROXY": "wandb_api_key wandb_http_proxy",
    "a progress bar shows only on a terminal": "disable_tqdm",
    "the model's name chooses the hub, as in modelscope:OWNER/REPO": """download_hub from_hf_hub
        from_aistudio from_modelscope""",
    "the model's own files decide": """use_huggingface_model convert_from_hf bos_token_id
        eos_token_id pad_token_id max_position_embeddings""",
    "ERNIEKit replaces it or never reads it": """lora bf16 fp16 per_device_train_batch_size
        per_device_eval_batch_size server_tp_degree do_predict do_export num_comparisons use_cls
        max_prompt_len hf_hub_id mergekit_task_config""",
    "ERNIEKit's reader gives every pair the same margin, for which the offset is 0": "offset_alpha",
    "evaluation_strategy alone sets the evaluation interval": "minimum_eval_times",
    "an export always holds its tokenizer": "copy_tokenizer",
    "it tunes FastDeploy's engine": """engine_worker_queue_port use_warmup gpu_memory_utilization
        max_num_batched_tokens block_size kv_cache_ratio load_choices""",
    "/metrics is on the server's own port": "metrics_port",
    "replies are parsed as the chat template writes them": "reasoning_parser tool_call_parser",
    "replies are always streamed": "stream stream_options",
}
_WITH_RULES = (*_RULED.split(), *FIXED)
KEYS = frozenset([*_WITH_RULES, *" ".join(_NO_EFFECT.values()).split()])


def close_keys(keys: Keys, unread: str) -> None:
    account_for_the_rest(keys, _NO_EFFECT, _WITH_RULES, unread)
