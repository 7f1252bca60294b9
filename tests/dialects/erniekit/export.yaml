compute_type: bf16
fine_tuning: LoRA
fp16_opt_level: O2
hf_hub_id: null
max_shard_size: 5
model_name_or_path: baidu/ERNIE-4.5-0.3B-Paddle
output_dir: ./output
pipeline_parallel_config: disable_partial_send_recv enable_clear_every_step_cache
pipeline_parallel_degree: 1
sequence_parallel: True
sharding: stage1
sharding_parallel_degree: 1
tensor_parallel_degree: 1
