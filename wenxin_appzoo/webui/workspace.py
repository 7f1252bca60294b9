"""The one folder that the pages read and write."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations, count
from pathlib import Path

from filelock import FileLock, Timeout

from wenxin_appzoo import tasks
from wenxin_appzoo.checkpoints.manifest import MANIFEST_FILE
from wenxin_appzoo.checkpoints.run_layout import CHECKPOINTS, saved_steps
from wenxin_appzoo.common.errors import UserError

DATA_SUFFIXES = (
    *(".tsv", ".csv", ".txt", ".xlsx", ".json", ".jsonl", ".conll", ".gz"),
    *(".parquet", ".arrow"),
)
SAMPLES = "data/samples/"
PREDICTIONS = "predictions"
TASKS = Path(tasks.__file__).parent
# For each Model, the example that its form starts from.
EXAMPLES = {
    model: TASKS / task / "examples" / f"{name}.json"
    for task, names in {
        "text_classification": {
            "Classification": "sentiment",
            "MultiLabel": "topics",
            "BagOfWords": "bag_of_words",
            "TextCnn": "cnn",
        },
        "text_matching": {
            "Matching": "joined",
            "TowerMatching": "towers",
            "Ranking": "ranking",
            "BagOfWordsRanking": "bag_of_words",
        },
        "text_retrieval": {"Embedding": "embedding", "Reranker": "reranker"},
        "sequence_labeling": {"Tagging": "entities"},
        "information_extraction": {"Extraction": "relations"},
        "regression": {"Regression": "similarity"},
        "question_answering": {"QuestionAnswering": "passages"},
        "masked_lm": {"MaskedLM": "domain"},
        "sft": {"Sft": "sft"},
        "dpo": {"Dpo": "dpo", "Reward": "reward", "Kto": "kto"},
        "grpo": {"Grpo": "grpo"},
        "pretraining": {"Pretrain": "continue_on_text"},
    }.items()
    for model, name in names.items()
}
_MOST_PIECES = 32
_RUN_NAME = re.compile(r"\w[\w-]{0,63}")


class Workspace:
    """Paths go in and out as text, relative to `root`, which is where commands run."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.incoming = self.root / ".incoming"  # Uploads, until they have been looked at.

    @contextmanager
    def claimed(self) -> Iterator[None]:
        for name in ("data", "models", "configs", "runs", "jobs", "exports", PREDICTIONS):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.root / ".webui.lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"{self.root} is open in another WebUI. Use that one.") from None
        with lock:
            try:
                yield
            finally:
                shutil.rmtree(self.incoming, ignore_errors=True)

    def holds(self, text: str) -> bool:
        """Whether this stays inside, if taken for a path or for several, as `BASE+ADAPTER` is."""
        pieces = text.split("+")
        spans = combinations(range(len(pieces) + 1), 2)
        paths = ("+".join(pieces[start:stop]) for start, stop in spans)
        return len(pieces) <= _MOST_PIECES and all(map(self._holds_path, paths))

    def _holds_path(self, text: str) -> bool:
        """Links are followed, in a folder too."""
        parts = re.split(r"[/\\]", text)
        if text.startswith(("/", "\\", "~")) or any(p[:1] == "." and p != "." for p in parts):
            return False
        try:
            path = self.root / text
            links = filter(Path.is_symlink, _contents(path)) if text else ()
            return all(each.resolve().is_relative_to(self.root) for each in (path, *links))
        except (OSError, ValueError, RuntimeError):  # Too long for a path, or with a NUL.
            return False

    def inside(self, text: str) -> Path:
        if not self.holds(text):
            raise UserError(f"'{text:.80}' is outside the workspace. Upload it, or copy it there.")
        return self.root / text

    def of_run(self, folder: str, name: str | None, suffix: str = "") -> Path:
        """A run's place in one of the workspace's folders."""
        if not _RUN_NAME.fullmatch(name or ""):
            raise UserError("A run needs a name of up to 64 letters, digits, '-' and '_'.")
        return self.inside(f"{folder}/{name}{suffix}")

    def data_files(self) -> list[str]:
        found = self._named(filter(Path.is_file, _contents(self.root / "data")))
        return sorted(found, key=lambda path: path.startswith(SAMPLES))

    def local_models(self) -> list[str]:
        return self._named(path for path in self.root.glob("models/*") if path.is_dir())

    def trained_models(self) -> list[str]:
        runs = (self.root / "runs" / name for name in self.run_names())
        saved = [self.name_of(run) for run in runs if saved_steps(run, CHECKPOINTS)]
        exports = (path.parent for path in self.root.glob(f"exports/*/{MANIFEST_FILE}"))
        return saved + self._named(it for it in exports if not any(it.glob("*.gguf")))

    def run_names(self) -> list[str]:
        """The newest first."""
        places = [*self.root.glob("jobs/*"), *self.root.glob("runs/*")]
        places = [p for p in places if _RUN_NAME.fullmatch(p.name) and self.holds(self.name_of(p))]
        places.sort(key=lambda place: -place.lstat().st_mtime)
        return list(dict.fromkeys(place.name for place in places if place.is_dir()))

    def free_run_name(self) -> str:
        taken = self.run_names()
        return next(name for number in count(1) if (name := f"run-{number}") not in taken)

    def add_data(self, source: Path, name: str, folder: str = "data/") -> str:
        """Another file of that name is never replaced: runs may depend on it."""
        name = re.sub(r"[^\w.-]", "_", name).lstrip(".")[-120:]
        if not name.lower().endswith(DATA_SUFFIXES):
            raise UserError(f"{name} is not a data file. Use one of: {' '.join(DATA_SUFFIXES)}.")
        if name.lower() == MANIFEST_FILE or name.lower().endswith(".index.json"):
            raise UserError(f"{name} is part of a model. Copy models into the folder 'models'.")
        stem, _, suffixes = name.partition(".")
        names = (f"{stem}-{number}.{suffixes}" if number > 1 else name for number in count(1))
        targets = (self.inside(folder + name) for name in names)
        target = next(t for t in targets if not t.exists() or filecmp.cmp(source, t, shallow=False))
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, draft := target.with_name(f".{target.name}.partial"))
            draft.rename(target)
        return self.name_of(target)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _named(self, paths: Iterator[Path]) -> list[str]:
        return sorted(filter(self.holds, map(self.name_of, paths)))


def _contents(folder: Path) -> Iterator[Path]:
    """At any depth. `rglob` would fail when a running job's draft folder vanishes."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in folders + files)
