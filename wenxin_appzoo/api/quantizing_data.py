"""A request to quantize, and its rows: some to calibrate on, and others to score on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import build
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import READERS
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.formats import is_pair
from wenxin_appzoo.data.conversations.layout import scored_part
from wenxin_appzoo.data.conversations.names import KNOWN_KEYS
from wenxin_appzoo.data.corpora.indexed import indexed_prefixes
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import ReaderConfig, ReaderOptions
from wenxin_appzoo.data.tables import data_exists, data_files, read_objects
from wenxin_appzoo.quantization.options import Method

_BATCH_TOKENS = 1024
GPTQ = ("wint4", "wint4/8")


@dataclass(frozen=True, kw_only=True)
class Request:
    model: str
    method: Method
    to: Path
    data: str | None = None
    calibration_data: str | None = None
    calibration_tokens: int = 32768
    score_tokens: int = 32768
    max_seq_len: int = 1024
    max_loss: float | None = None
    plain_rounding: bool = False
    bits: float | None = None

    @property
    def calibrates(self) -> bool:
        return self.method == "fp8" or (self.method in GPTQ and not self.plain_rounding)


@dataclass(frozen=True)
class Rows:
    calibration: list[Examples]
    scored: Examples | None

    @property
    def counts(self) -> dict[str, int]:
        assert self.scored is not None
        if "targets" not in self.scored.names:
            return {"rows": len(self.scored)}
        rows = (self.scored.take(np.array([row])) for row in range(len(self.scored)))
        return {
            "rows": len(self.scored),
            "tokens": sum(int((scored_part(r)[1] >= 0).sum()) for r in rows),
        }


def read_rows(request: Request, saved: SavedModel, assets: Assets) -> Rows:
    """Of one file, the first rows calibrate and the last are scored."""
    data = _load(request.data, request, saved, assets) if request.data else None
    calibration, used = [], 0
    if request.calibrates:
        own = request.calibration_data
        source = _load(own, request, saved, assets) if own else data
        assert source is not None
        count = _rows_for(source.lengths, request.calibration_tokens)
        if not own:
            count = used = min(count, len(source) // 2)
        if not count:
            raise UserError(f"{request.data} is too short to both calibrate and score. Add more.")
        batches = np.cumsum(source.lengths[:count]) // _BATCH_TOKENS
        calibration = [source.take(np.flatnonzero(batches == n)) for n in np.unique(batches)]
    if data is None:
        return Rows(calibration, None)
    if saved.generates:
        used = max(used, len(data) - _rows_for(data.lengths[::-1], request.score_tokens))
    return Rows(calibration, data.take(np.arange(used, len(data))))


def _rows_for(lengths: np.ndarray, tokens: int) -> int:
    return min(len(lengths), int(np.searchsorted(np.cumsum(lengths[:tokens]), tokens)) + 1)


def _load(path: str, request: Request, saved: SavedModel, assets: Assets) -> Examples:
    if not data_exists(path):
        raise UserError(f"'{path}' does not exist.")
    block: dict[str, Any] = saved.described.reader
    if saved.generates:
        block = {
            "type": _reader_for(path),
            "config": {"max_seq_len": min(request.max_seq_len, assets.max_positions)},
        }
    options = build(
        ReaderOptions, block | {"config": block.get("config", {}) | {"data_path": path}}
    )
    return READERS.find(options.type)(options, "dev_reader").load(assets)


def _reader_for(path: str) -> str:
    if indexed_prefixes(path):
        return "PretrainReader"
    rows = read_objects(
        data_files(path)[0], ReaderConfig(data_path=path), "text", ["text", *KNOWN_KEYS]
    )
    first = next((row.cells for row in rows if not row.fault), {"text": ""})
    return "PretrainReader" if "text" in first else "DpoReader" if is_pair(first) else "SftReader"
