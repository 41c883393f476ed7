"""Shows the code that the five scripts share, and copies one script's version of it to the others.

    python -m benchmark.sections                        # who shares what, and any drift; fails on drift
    python -m benchmark.sections --sync sac_dmc_ear.py  # after editing that script
    python -m benchmark.sections --stamp                # after that, to mark the scripts as the project's own code

A section runs from one ruled comment to the next. Scripts of a family share the sections of one title, and all
five share those in `COMMON`. Outside them, a function or class of one name is shared too, unless it is in `OWN`.
"""

import ast
import difflib
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

ROOT = Path(__file__).parent.parent
COMMON = {"Players", "Gymnasium", "Runs and checkpoints", "The machine", "Command line"}
OWN_SECTIONS = {"Defaults", "This script's suites", "Augmentations"}
OWN = {"Args", "make_args", "make_learner", "format_1_settings", "make_control", "Baseline"}
OWN |= {"SAR", "StyleGenerator", "divergence", "color_jitter", "kl_divergence", "training_suite"}
PER_FAMILY = {"Agent", "Batch", "Collector", "actor_loss", "critic_loss", "train", "evaluate", "canonical_env_id"}
PER_FAMILY |= {"check_suites", "check_args", "check_sizes"}
RULE = re.compile(r"^# -{10,} (.+) -{10,}$", re.MULTILINE)

Part = tuple[str, str]  # a title or a name, and the family that shares it, if not both do


@dataclass
class Args:
    """Show the code that the scripts share, or sync it."""

    sync: Path | None = None
    """overwrite the other scripts' shared code with this script's"""
    folder: Path = ROOT
    """where the scripts are"""
    stamp: bool = False
    """write each script's checksum into its RELEASES, so that its runs do not count as an edited copy's"""


def sections(source: str, family: str) -> Iterator[tuple[Part, str]]:
    rules = list(RULE.finditer(source))
    for rule, end in zip(rules, [*(rule.start() for rule in rules[1:]), len(source)], strict=True):
        if rule[1] not in OWN_SECTIONS:
            yield (rule[1], "" if rule[1] in COMMON else family), source[rule.start() : end]


def definitions(source: str, family: str) -> Iterator[tuple[Part, str]]:
    lines = source.splitlines(keepends=True)
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in OWN:
            first = min(part.lineno for part in [node, *node.decorator_list])
            yield (node.name, family if node.name in PER_FAMILY else ""), "".join(lines[first - 1 : node.end_lineno])


def copies(folder: Path, whole_sections: bool) -> dict[Part, dict[Path, str]]:
    """Each script's text of every section, or of every definition, that more than one script has."""
    found: dict[Part, dict[Path, str]] = defaultdict(dict)
    for path in sorted([*folder.glob("ppo_procgen_*.py"), *folder.glob("sac_dmc_*.py")]):
        if f'\nSCRIPT = "{path.stem}"' in (source := path.read_text(encoding="utf-8")):  # not a user's copy
            for part, text in (sections if whole_sections else definitions)(source, path.name[:3]):
                found[part][path] = text
    return {part: texts for part, texts in found.items() if len(texts) > 1}


def sync(folder: Path, model: Path) -> None:
    for whole_sections in True, False:
        for (name, _), texts in copies(folder, whole_sections).items():
            for path, text in texts.items():
                if model in texts and text != texts[model]:
                    path.write_text(path.read_text(encoding="utf-8").replace(text, texts[model]), encoding="utf-8")
                    print(f"{path.name}: took {name}")


def stamped(source: str) -> str:
    """The source with its own checksum as the last of its RELEASES. That line is left out of the checksum."""
    checksum = zlib.crc32(re.sub(r"(?m)^RELEASES = .*\n", "", source).encode())
    return re.sub(r"(?m)^(RELEASES = \(.*, )\d+\)", rf"\g<1>{checksum})", source)


def drift(folder: Path) -> list[str]:
    """A diff for each copy that differs from the first script's: of sections or, if they agree, of definitions."""
    for whole_sections in True, False:
        diffs = []
        for (name, _), texts in copies(folder, whole_sections).items():
            (first, model), *others = texts.items()
            for path, text in others:
                names = f"{first.name}: {name}", f"{path.name}: {name}"
                diffs.append("".join(difflib.unified_diff(model.splitlines(True), text.splitlines(True), *names)))
        if any(diffs):
            break
    return list(filter(None, diffs))


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    folder = args.folder.expanduser().resolve()
    try:
        shared = copies(folder, whole_sections=True)
        if args.sync:
            if not any((model := (folder / args.sync).resolve()) in texts for texts in shared.values()):
                sys.exit(f"error: {args.sync} is not one of the five scripts in {folder}.")
            drift(folder)  # every script must parse before any is written
            sync(folder, model)
        else:
            for (title, _), texts in shared.items():
                lines = next(iter(texts.values())).count("\n")
                print(f"{title:<22}{lines:>4} lines  {', '.join(path.stem for path in texts)}")
        if args.stamp:
            for path in shared["Players", ""]:
                path.write_text(stamped(path.read_text(encoding="utf-8")), encoding="utf-8")
        if diffs := drift(folder):
            sys.exit("\n".join([*diffs, "error: these copies differ. Name the right script with --sync."]))
    except SyntaxError as error:
        sys.exit(f"error: a script does not parse: {error}")


if __name__ == "__main__":
    main()
