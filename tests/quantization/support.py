import json

from tests.experts import MOE, write_experts
from tests.language import DECODER, write_language_tasks
from wenxin_appzoo.cli import main

# Wide enough for whole groups of 64 inputs on each of two ranks.
_WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_hidden_layers": 2}
DENSE = DECODER | _WIDE | {"attention_bias": True}
SPARSE = MOE | _WIDE | {"moe_intermediate_size": 128, "moe_num_experts": 4}


def set_up(folder, config=DENSE):
    write_language_tasks(folder, write_experts(folder / "model", config, std=0.08))


def quantize(capsys, model, method, *flags, to="small", status=0):
    capsys.readouterr()
    assert main(["quantize", str(model), "--method", method, "--to", to, *flags]) == status
    captured = capsys.readouterr()
    return captured.err if status else json.loads(captured.out)
