"""Megatron Core's own GPTModel on CPU ranks: `python megatron_ranks.py JOBS.json`.

In each job the ranks load `root/release` strictly and run `ids` through the pipeline. They leave
the logits in `root/logits.pt`, and save themselves in `root/iter_0000500` as training would.
"""

import json
import multiprocessing
import random
import signal
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

SAME_IN_CONFIG = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("kv_channels", "normalization", "add_bias_linear", "add_qkv_bias", "rotary_interleaved"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
    "virtual_pipeline_model_parallel_size",
)


def stay_on_the_cpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    tensor_parallel.get_cuda_rng_tracker().fork = nullcontext
    torch.set_num_threads(1)


def load(path):
    with torch.serialization.safe_globals([Namespace]):
        return torch.load(path, weights_only=True)


def build(args, changes, virtual_stage):
    config = TransformerConfig(
        **{key: getattr(args, key) for key in SAME_IN_CONFIG},
        **changes,
        layernorm_epsilon=args.norm_epsilon,
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    stage = {"ignore_virtual": False, "vp_stage": virtual_stage}
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=parallel_state.is_pipeline_last_stage(**stage),
        parallel_output=False,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=getattr(args, "use_rope_scaling", False),
        rope_scaling_factor=getattr(args, "rope_scaling_factor", 8.0),
        seq_len_interpolation_factor=getattr(args, "rotary_seq_len_interpolation_factor", None),
        vp_stage=virtual_stage,
    ).eval()


@torch.no_grad()
def forward(model, ids):
    """Logits from the last chunk, and None from the others."""
    length = ids.shape[1]
    if not model.pre_process:
        hidden = torch.empty(length, 1, model.config.hidden_size)
        torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = model(ids, torch.arange(length)[None], future)
    if model.post_process:
        return output[0]
    torch.distributed.send(output, parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def run_rank(rank, job, args):
    root, virtual = Path(job["root"]), args.virtual_pipeline_model_parallel_size
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    torch.distributed.init_process_group("gloo", f"file://{root}/store", None, tp * pp, rank)
    parallel_state.initialize_model_parallel(tp, pp, virtual, create_gloo_process_groups=False)
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}" if pp > 1 else ""
    content = load(root / "release" / name / "model_optim_rng.pt")
    stages = {f"model{n}": n for n in range(virtual)} if virtual else {"model": None}
    models = {key: build(args, job["changes"], stage) for key, stage in stages.items()}
    for key, model in models.items():
        model.load_state_dict(content[key], strict=True)
        logits = forward(model, torch.tensor([job["ids"]]))
    if rank == tp * pp - 1:
        torch.save(logits, root / "logits.pt")

    optimizer = torch.optim.AdamW(model.parameters())
    others = {"attention_backend": AttnBackend.auto, "exit_signal": signal.SIGTERM}
    trained = {
        "args": Namespace(**vars(args), **others, params_dtype=torch.float32, load=str(root)),
        "checkpoint_version": 3.0,
        "iteration": 500,
        **{key: model.state_dict_for_save_checkpoint() for key, model in models.items()},
        "optimizer": optimizer.state_dict(),
        "rng_state": [(random.getstate(), np.random.get_state(), torch.get_rng_state())],
    }
    (root / "iter_0000500" / name).mkdir(parents=True)
    torch.save(trained, root / "iter_0000500" / name / "model_optim_rng.pt")
    torch.distributed.barrier()


def run_job(job):
    args = load(min(Path(job["root"]).glob("release/mp_rank_*/*.pt")))["args"]
    count = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    fork = multiprocessing.get_context("fork")  # Importing takes longer than all the rest.
    ranks = [fork.Process(target=run_rank, args=(n, job, args), daemon=True) for n in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        assert rank.exitcode == 0, job


if __name__ == "__main__":
    stay_on_the_cpu()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run_job(job)
