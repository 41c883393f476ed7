"""Downloads the official data sets into a folder that the scripts take as --data-dir.

python -m benchmark.download davis video_easy video_hard --data-dir data
"""

import io
import pickletools
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import requests
import tyro
from tqdm import tqdm

GITHUB = "https://raw.githubusercontent.com"
VIDEOS = (
    f"{GITHUB}/nicklashansen/dmcontrol-generalization-benchmark/ff9c0aa8d47685ed972414c67f1b7225e37ff85e/src/env/data"
)
TEXTURES = (
    f"{GITHUB}/TonyLianLong/VAI-ReinforcementLearning/efc6a3b7b71a730f7f44ed9dac5095af346bf0fe"
    "/src/env/drawerworld/metaworld/envs/assets_v1/textures"
)
# Bytes that a file of each kind has near its start. A proxy's error page has none of them.
SIGNATURES = {".zip": b"PK", ".tar": b"ustar", ".mp4": b"ftyp", ".png": b"PNG", ".pt": b"grid_rgb1"}


class DataSet(NamedTuple):
    folder: str
    urls: list[str]


SETS = {
    "davis": DataSet("DAVIS", ["https://data.vision.ee.ethz.ch/csergi/share/davis/DAVIS-2017-trainval-480p.zip"]),
    "places": DataSet("places", ["http://data.csail.mit.edu/places/places365/places365standard_easyformat.tar"]),
    "video_easy": DataSet("video_easy", [f"{VIDEOS}/video_easy/video{i}.mp4" for i in range(10)]),
    "video_hard": DataSet("video_hard", [f"{VIDEOS}/video_hard/video{i}.mp4" for i in range(100)]),
    "colors": DataSet("colors", [f"{VIDEOS}/color_{level}.pt" for level in ("easy", "hard")]),
    "drawerworld": DataSet(
        "drawerworld", [f"{TEXTURES}/{name}.png" for name in ("blanket", "fabric", "metal", "marble", "wood")]
    ),
}


@dataclass
class Args:
    """Download the official data sets. A download that was cut off continues when it is run again."""

    sets: tyro.conf.Positional[
        tuple[Literal["davis", "places", "video_easy", "video_hard", "colors", "drawerworld"], ...]
    ]
    """the sets to fetch; davis is about 1 GB, and places about 24 GB and as much again while it unpacks"""
    data_dir: Path = Path("data")
    """the folder to give the scripts as --data-dir"""
    mirror: str | None = None
    """a server that holds the same paths, in place of each official host"""


def fetch(url: str, path: Path) -> None:
    """Streams `url` to `path`, continuing from the part that an earlier try left."""
    partial = path.with_name(f"{path.name}.partial")
    have = partial.stat().st_size if partial.exists() else 0
    start = max(have - 1, 0)  # asking for the last byte again keeps the range valid when the part is whole
    headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        response.raise_for_status()
        start *= response.status_code == 206  # a server may ignore the range
        size = int(response.headers.get("Content-Length", 0))
        bar = tqdm(desc=path.name, total=size and start + size, initial=start, unit="B", unit_scale=True, leave=False)
        with partial.open("ab") as file, bar:
            file.truncate(start)
            for chunk in response.iter_content(1 << 16):
                bar.update(file.write(chunk))
    with partial.open("rb") as file:
        genuine = SIGNATURES[path.suffix] in file.read(512)
    if not genuine:
        partial.unlink()
        raise OSError(f"{url} did not send a {path.suffix} file")
    partial.replace(path)


def read_colors(path: Path) -> np.ndarray:
    """The benchmark's 100 entries, as rows of floor, floor, body and sky. Its pickle is read as text, and never run."""
    file, strings = io.BytesIO(path.read_bytes()), []
    for _ in range(4):  # torch's old format has three small pickles before the content
        strings = [str(value) for opcode, value, _ in pickletools.genops(file) if opcode.name == "BINUNICODE"]
    keys = [text for text in strings if "_rgb" in text]  # the first entry spells them out, and the others repeat them
    colors = np.frombuffer("".join(text for text in strings if len(text) == 24).encode("latin1"), "<f8")
    order = [keys.index(key) for key in ("grid_rgb1", "grid_rgb2", "self_rgb", "skybox_rgb")]
    return colors.reshape(100, 4, 3)[:, order].reshape(100, 12)


def unpack_tar(path: Path, folder: Path) -> None:
    """Its plain files, and only into `folder`. Python has a filter for that from 3.11.4 on, which Debian 12 lacks."""
    with tarfile.open(path) as archive:
        for member in archive:
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise tarfile.TarError(f"{member.name} lies outside its folder")
            if member.isfile() and (source := archive.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(source, file)


def install(data_set: DataSet, data_dir: Path, mirror: str | None) -> None:
    """The set's folder appears only once it is whole, so no script ever reads a part of it."""
    staging = data_dir / f".{data_set.folder}.partial"
    content = staging / data_set.folder
    content.mkdir(parents=True, exist_ok=True)
    for url in data_set.urls:
        name = url.rsplit("/", 1)[1]
        archive = name.endswith((".zip", ".tar", ".pt"))
        path = (staging if archive else content) / name
        if not path.exists():
            fetch(mirror.rstrip("/") + urlsplit(url).path if mirror else url, path)
        try:
            if name.endswith(".zip"):  # it has the set's folder at its top
                shutil.unpack_archive(path, staging)
            elif name.endswith(".tar"):
                unpack_tar(path, content)
            elif name.endswith(".pt"):
                np.savetxt(content / f"{path.stem}.csv", read_colors(path), delimiter=",")
        except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, ValueError) as error:
            shutil.rmtree(staging)
            raise OSError(f"{name} is damaged ({error})") from error
    content.replace(data_dir / data_set.folder)
    shutil.rmtree(staging)


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    if not args.sets:
        sys.exit(f"error: name the sets to download: {', '.join(SETS)}.")
    data_dir, failed = args.data_dir.expanduser(), []
    for name in args.sets:
        folder = data_dir / SETS[name].folder
        try:
            if folder.is_dir() and any(folder.iterdir()):
                print(f"{name}: {folder} is there already, and is left as it is.")
                continue
            install(SETS[name], data_dir, args.mirror)
            print(f"{name}: saved in {folder}")
        except OSError as error:
            print(f"error: {name}: {error}", file=sys.stderr)
            failed.append(name)
    if failed:
        sys.exit(f"error: could not get {', '.join(failed)}. Run the same command again to continue.")


if __name__ == "__main__":
    main()
