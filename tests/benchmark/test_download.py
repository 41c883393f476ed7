import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import imageio.v3 as iio
import numpy as np
import pytest
import torch

import sac_dmc_baselines
from benchmark import download

PICTURE = np.random.default_rng(0).integers(256, size=(320, 320, 3), dtype=np.uint8)
COLORS = np.random.default_rng(0).random((100, 4, 3))


class Trap:
    def __reduce__(self):
        return divmod, (1, 0)  # whoever runs this pickle fails


@pytest.fixture(scope="module")
def official_files():
    """Small files in the layout of each official set."""
    jpeg = iio.imwrite("<bytes>", PICTURE, extension=".jpg", quality=100)
    with zipfile.ZipFile(davis := io.BytesIO(), "w") as archive:
        for name in ("bear/00000.jpg", "bear/00001.jpg", "bus/00000.jpg"):
            archive.writestr(f"DAVIS/JPEGImages/480p/{name}", jpeg)
    with tarfile.open(fileobj=(places := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("places365_standard/train/alley/00000001.jpg")
        member.size = len(jpeg)
        archive.addfile(member, io.BytesIO(jpeg))
    entries = [dict(zip(("grid_rgb1", "self_rgb", "skybox_rgb", "grid_rgb2"), row, strict=True)) for row in COLORS]
    torch.save([*entries, Trap()], colors := io.BytesIO(), _use_new_zipfile_serialization=False)
    contents = {
        ".pt": colors.getvalue(),
        ".zip": davis.getvalue(),
        ".tar": places.getvalue(),
        ".mp4": iio.imwrite("<bytes>", np.stack([PICTURE[:16, :16]] * 2), extension=".mp4", codec="h264"),
        ".png": iio.imwrite("<bytes>", PICTURE[:16, :16], extension=".png"),
    }
    return {urlsplit(url).path: contents[Path(url).suffix] for data in download.SETS.values() for url in data.urls}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path not in server.files:
            return self.send_error(404)
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) * server.ranges
        body = server.files[self.path][start:]
        server.starts.append(start)
        self.send_response(206 if server.ranges else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cut_at])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(official_files, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.starts, server.ranges, server.cut_at = dict(official_files), [], True, None
        server.data = tmp_path / "my data é"
        flags = "--data-dir", f"{server.data}/", "--mirror", f"http://127.0.0.1:{server.server_port}/"
        server.download = lambda *sets: download.main([*sets, *flags])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def path_of(name):
    return urlsplit(download.SETS[name].urls[-1]).path


def test_every_set_lands_where_its_reader_looks_and_is_fetched_once(server):
    server.download(*download.SETS)
    folders = {path.name for path in server.data.iterdir()}
    assert folders == {"DAVIS", "places", "video_easy", "video_hard", "colors", "drawerworld"}
    for name, count in (("DAVIS", 2), ("video_easy", 10), ("video_hard", 100)):
        videos = sac_dmc_baselines.Videos(str(server.data), name, 1000)
        assert (videos.count, videos.about["stand_in"]) == (count, False)
    assert len(sac_dmc_baselines.find_files(server.data / "places", (".jpg",))) == 1
    assert {path.stem for path in server.data.glob("drawerworld/*")} == {"blanket", "fabric", "metal", "marble", "wood"}
    server.starts.clear()
    server.download(*download.SETS)
    assert not server.starts


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_leaves_no_set_and_continues(server, ranges):
    server.ranges, server.cut_at = ranges, 200_000
    with pytest.raises(SystemExit, match="could not get davis"):
        server.download("davis")
    assert not (server.data / "DAVIS").exists()
    server.cut_at = None
    server.download("davis")
    assert (server.starts[-1] > 100_000) == ranges
    assert iio.imread(server.data / "DAVIS/JPEGImages/480p/bus/00000.jpg").shape == PICTURE.shape


def test_each_failure_is_named_and_the_other_sets_still_come(server, capsys):
    server.files[path_of("davis")] = server.files[path_of("davis")][:1000]
    server.files[path_of("places")] = b"<html>Please log in</html>"
    del server.files[path_of("video_easy")]
    with pytest.raises(SystemExit, match="could not get davis, places, video_easy"):
        server.download("davis", "places", "video_easy", "drawerworld")
    errors = capsys.readouterr().err
    assert "480p.zip is damaged" in errors and "did not send a .tar file" in errors and "404" in errors
    assert [path.name for path in server.data.glob("[!.]*")] == ["drawerworld"]


def test_the_colours_are_read_without_running_their_pickle(official_files, tmp_path):
    (path := tmp_path / "color_hard.pt").write_bytes(
        next(x for url, x in official_files.items() if url.endswith(".pt"))
    )
    assert np.array_equal(download.read_colors(path), COLORS[:, [0, 3, 1, 2]].reshape(100, 12))


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with tarfile.open(path := tmp_path / "bad.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    with pytest.raises(tarfile.TarError, match="outside its folder"):
        download.unpack_tar(path, tmp_path / "places")
    assert not (tmp_path / "escaped").exists()
