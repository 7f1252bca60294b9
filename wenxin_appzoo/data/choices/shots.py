"""Few-shot examples: the first solved questions of the same subject."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.choices.files import SPLIT, Question, read_questions, stem_of
from wenxin_appzoo.data.options import ReaderConfig


def find_shots(
    questions: Sequence[Question], count: int, source: str | None, config: ReaderConfig
) -> dict[str, list[Question]]:
    """By subject. They come from `source`, or else from the dev files that were published."""
    subjects = list(dict.fromkeys(it.subject for it in questions))
    if not count:
        return {subject: [] for subject in subjects}
    files = dict.fromkeys(it.path for it in questions)
    solved = defaultdict(list)
    for path in [source] if source else dict.fromkeys(map(_dev_file, files)):
        for shot in read_questions(replace(config, data_path=str(path)))[0]:
            solved[shot.subject].append(shot)
    is_for_all = source and len(solved) == 1 and Path(source).is_file()
    shots = {it: solved[next(iter(solved)) if is_for_all else it][:count] for it in subjects}
    for subject, found in shots.items():
        if len(found) < count:
            about = f" about '{subject}'" * (not is_for_all)
            raise UserError(
                f"{source or 'The dev split'} has {len(found)} question(s){about}, and --shots is "
                f"{count}. Lower it, or name other examples in --shots-from."
            )
    return shots


def _dev_file(path: Path) -> Path:
    """`test/anatomy_test.csv` has `dev/anatomy_dev.csv`. A hub keeps both in one folder."""
    stem, folder = stem_of(path), path.absolute().parent
    split = SPLIT.search(stem)
    name = f"{stem[: split.start(1)]}dev{'-*' * bool(split[2])}" if split else glob.escape(stem)
    for place in (folder, folder.parent / "dev"):
        if found := [it for it in sorted(place.glob(f"{name}.*")) if not it.samefile(path)]:
            return found[0]
    raise UserError(
        f"{path}: --shots needs solved examples, and {folder.parent / 'dev'} has none for this "
        "file. Name a file or folder of them in --shots-from."
    )
