"""Running `wenxin convert`, and comparing what it writes bit for bit."""

from pathlib import Path

import safetensors

from wenxin_appzoo import cli


def command(source, target, load, save, *flags, tp=None, pp=None):
    sizes = {"tensor": tp, "pipeline": pp}
    return [
        *("convert", f"--load_platform={source}", f"--save_platform={target}"),
        *(f"--load_ckpt_path={load}", f"--save_ckpt_path={save}", *flags),
        *(f"--{kind}_model_parallel_size={size}" for kind, size in sizes.items() if size),
    ]


def convert(source, target, load, save, *flags, **sizes):
    assert cli.main(command(source, target, load, save, *flags, **sizes)) == 0
    return Path(save)


def bits(folder):
    """The dtype, shape and bytes of each tensor, as the `safetensors` library reads them."""
    files = Path(folder).glob("model*.safetensors")
    tensors = dict(pair for path in files for pair in safetensors.deserialize(path.read_bytes()))
    assert tensors
    return tensors
