"""The spellings of a task. It imports nothing heavy, because grid.sh runs it: `python names.py NAME...`."""

import re
import sys


def spelling(task: str) -> str:
    """What the usual spellings of a task have in common."""
    return re.sub(r"^(dm_control|dmc)[-_/:]|procgen|v0$|[\W_]", "", task.lower())


def identity(task: str) -> str:
    """`spelling`, except that a Gymnasium id stays apart from a task of the same letters, as Maze-v0 from maze."""
    is_gym_id = re.search(r"[:-].*-v\d|[A-Z].*-v\d", task) and not re.search(r"(?i)procgen|^dm(c|_control)[-_/:]", task)
    return re.sub("[/:]", "_", task) if is_gym_id else spelling(task)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(identity(name))
