max_model_len: 131072
max_new_tokens: 8192
model_name_or_path: baidu/ERNIE-4.5-0.3B-Paddle
output_dir: None
port: 8188
temperature: 0.95
tensor_parallel_degree: 1
top_p: 0.7
