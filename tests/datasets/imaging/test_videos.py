import struct

import cv2
import numpy as np
import pytest

from aro_datasets.imaging.videos import Video


def video(path, codec, frames=200):
    """Each frame's brightness is its number."""
    writer, rng = (
        cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 25, (64, 64)),
        np.random.default_rng(0),
    )
    for number in range(frames):
        frame = np.full((64, 64, 3), number, np.uint8)
        frame[32:] = rng.integers(0, 256, (32, 64, 3))
        writer.write(frame)
    writer.release()
    return path


def read(path):
    source = Video(path)
    return {number: frame[:16].mean() for number, frame in source.frames()}, " ".join(source.faults)


KINDS = [("a.avi", "MJPG"), ("a.avi", "mp4v"), ("a.mp4", "mp4v"), ("a.mkv", "mp4v"), ("a.ts", "mp4v")]


@pytest.mark.parametrize(("name", "codec"), KINDS)
def test_a_sound_video_is_read_whole_and_has_no_fault(tmp_path, name, codec):
    frames, faults = read(video(tmp_path / name, codec))
    assert (list(frames), faults) == (list(range(200)), "")


def test_damaged_frames_are_named_and_the_others_keep_their_numbers(tmp_path):
    path = video(tmp_path / "a.avi", "MJPG")
    data, start = bytearray(path.read_bytes()), 0
    for number in range(51):
        start = data.index(b"\xff\xd8\xff", start + 1)
        if number in (0, 20, 21, 50):
            length = int.from_bytes(data[start - 4 : start], "little")
            data[start : start + length] = bytes(length)
    path.write_bytes(data)
    frames, faults = read(path)
    assert sorted(set(range(200)) - set(frames)) == [0, 20, 21, 50]
    assert frames[199] == pytest.approx(199, abs=2)
    assert faults.endswith("a.avi: damaged frames, 4 in all: 0, 20, 21, 50. The rest are done.")


@pytest.mark.parametrize(("name", "codec"), [KINDS[0], KINDS[1], KINDS[3]])
def test_a_cut_video_is_named(tmp_path, name, codec):
    path = video(tmp_path / name, codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames, faults = read(path)
    assert 80 < len(frames) < 120
    assert "of its 200 frames" in faults


@pytest.mark.parametrize(("name", "codec"), [*KINDS[3:], ("a.m2ts", "mp4v"), ("a.flv", "FLV1"), ("a.wmv", "WMV2")])
def test_a_short_cut_and_a_hole_that_the_decoder_passes_over_are_named(tmp_path, name, codec):
    data = (path := video(tmp_path / name, codec)).read_bytes()
    assert not read(path)[1]
    path.write_bytes(data[: len(data) * 97 // 100])
    assert "cut or damaged" in read(path)[1]
    if name != "a.wmv":
        path.write_bytes(data[:20_000] + bytes(20_000) + data[40_000:])
        assert "damaged" in read(path)[1]


def test_an_mp4_whose_index_points_past_its_end_is_named(tmp_path):
    """As a cut leaves one that has its index first."""
    path = video(tmp_path / "a.mp4", "mp4v")
    data = path.read_bytes()
    media, index = data.index(b"mdat") - 4, data.rindex(b"moov") - 4
    moved = bytearray(data[index:])
    table = moved.index(b"stco") + 8
    for entry in range(struct.unpack_from(">I", moved, table)[0]):
        place = table + 4 + 4 * entry
        struct.pack_into(">I", moved, place, struct.unpack_from(">I", moved, place)[0] + len(moved))
    path.write_bytes(data[:media] + moved + data[media : index // 2])
    assert "of its 200 frames" in read(path)[1]


def test_frames_that_an_editor_has_hidden_are_no_fault(tmp_path):
    path = video(tmp_path / "a.mp4", "mp4v")
    data = bytearray(path.read_bytes())
    scale = struct.unpack_from(">I", data, data.rindex(b"mdhd") + 16)[0]
    struct.pack_into(">II", data, data.rindex(b"elst") + 12, 7800, scale // 5)  # It starts five frames in.
    path.write_bytes(data)
    frames, faults = read(path)
    assert (len(frames), faults) == (195, "")
