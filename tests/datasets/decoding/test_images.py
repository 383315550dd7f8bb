import io
import json
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from aro_datasets.dataset.decoded import DecodedSplit
from aro_datasets.dataset.shards import open_dataset
from aro_datasets.dataset.yolo_folder import CachedYolo
from aro_datasets.decoding.file_types import IMAGE_SUFFIXES
from aro_datasets.decoding.sample_ranges import FULL_16_BITS, extremes_of, shared_range, to_8_bits
from aro_datasets.errors import AroError
from aro_datasets.images import decode
from support import invoke, write_files

PHOTO = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), (64, 48))
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def saved(pixels, form, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def encoded(samples, suffix):
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples)[1].tobytes()


def tiff(samples, planar=False, **more):
    height, width, bands = samples.shape
    strips = [samples[..., band].tobytes() for band in range(bands)] if planar else [samples.tobytes()]
    tags = ImageFileDirectory_v2()
    tags.update({256: width, 257: height, 258: (samples.itemsize * 8,) * bands, 262: 1, 277: bands, 278: height})
    tags.update({284: 1 + planar, 339: ("uif".index(samples.dtype.kind) + 1,) * bands})
    tags[273], tags[279] = tuple(index * len(strips[0]) for index in range(len(strips))), tuple(map(len, strips))
    tags.update({{"orientation": 274, "no_data": 42113}[name]: value for name, value in more.items()})
    tags.save(file := io.BytesIO())
    return file.getvalue() + b"".join(strips)


def scene(ground, thing, dtype=np.uint16):
    samples = np.full((48, 64), ground, dtype)
    samples[12:36, 24:40] = thing
    return samples


def dataset_of(folder, images, suffix):
    files = {"classes.txt": "fish"}
    for index, image in enumerate(images):
        split = "train" if index else "val"
        files |= {f"{split}/images/{index}{suffix}": image, f"{split}/labels/{index}.txt": "0 .5 .5 .25 .5"}
    return open_dataset(str(write_files(folder, files)))


@pytest.mark.parametrize("suffix", "avif jp2 j2k ppm gif mpo tga pcx qoi sgi dds dib jpe apng".split())  # noqa: SIM905
def test_each_type_is_read_as_pillow_reads_it(suffix):
    data = saved(PHOTO, Image.registered_extensions()[f".{suffix}"])
    assert f".{suffix}" in IMAGE_SUFFIXES
    for sample_range in (None, (5.0, 6.0)):
        np.testing.assert_allclose(
            decode(data, "", sample_range), Image.open(io.BytesIO(data)).convert("RGB"), atol=3
        )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_and_deep_images_are_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PHOTO, "PNG", exif=exif)))))
    deep = PHOTO.astype(np.uint16)
    for planar in (False, True):
        np.testing.assert_array_equal(decode(tiff(deep, planar, orientation=orientation), "", (0, 256)), upright)
    for form in ("PNG", "TIFF"):
        grey = decode(saved(deep[..., 0], form, exif=exif.tobytes()), "", (0, 256))
        np.testing.assert_array_equal(grey[..., 2], upright[..., 0])
    assert np.abs(decode(saved(PHOTO, "AVIF", exif=exif, quality=95), "").astype(int) - upright).mean() < 4


@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 5])
def test_tiff_samples_of_any_type_and_layout(dtype, bands):
    samples = np.dstack([PHOTO, PHOTO[::-1]])[..., :bands].astype(dtype)
    expected = PHOTO if bands > 2 else PHOTO[..., [0, 0, 0]]
    for planar in (False, True):
        np.testing.assert_array_equal(decode(tiff(samples, planar), "", (0, 256)), expected)


@pytest.mark.parametrize(("suffix", "dtype"), [(".png", "u2"), (".ppm", "u2"), (".tif", "f4"), (".pfm", "f4")])
def test_deep_colours_keep_their_order(suffix, dtype):
    np.testing.assert_array_equal(decode(encoded(PHOTO.astype(dtype), suffix), "", (0, 256)), PHOTO)


@pytest.mark.parametrize(
    ("data", "pixel"),
    [
        (b"P5\n# A comment\n1 1 15\n\x05", [85, 85, 85]),
        (b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 3\nMAXVAL 255\nTUPLTYPE RGB\nENDHDR\n\1\2\3", [1, 2, 3]),
        (b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 4\nMAXVAL 255\nTUPLTYPE RGB_ALPHA\nENDHDR\n\1\2\3\4", [1, 2, 3]),
        (b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 3\nMAXVAL 4095\nTUPLTYPE RGB\nENDHDR\n\0\1\0\2\0\3", [1, 2, 3]),
        (b"P7\nWIDTH 1\nHEIGHT 1\nDEPTH 1\nMAXVAL 4095\nTUPLTYPE GRAYSCALE\nENDHDR\n\0\7", [7, 7, 7]),
    ],
)
def test_netpbm_levels_and_colour_order(data, pixel):
    assert decode(data, "", (0, 256)).tolist() == [[pixel]]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}], ids=str)
def test_a_jpeg_is_read_without_its_end_marker_but_never_with_pixels_missing(options):
    data = saved(PHOTO, "JPEG", **options)
    whole = decode(data, "")
    for cut in (1, 2):
        np.testing.assert_array_equal(decode(data[:-cut], ""), whole)
    for cut in range(5, len(data) - 2):
        with pytest.raises(AroError, match="not a readable image"):
            decode(data[:-cut], "")


@pytest.mark.parametrize(
    ("data", "name", "kind"), [(HEIC, "a.jpg", "HEIC"), (b"?", "a.JXL", "JPEG XL"), (b"v/1\x01", "a", "OpenEXR")]
)
def test_a_type_that_we_cannot_read_is_named(data, name, kind):
    with pytest.raises(AroError, match=kind):
        decode(data, name)


@pytest.mark.parametrize(
    ("ground", "thing", "dtype", "fill"),
    [
        (1000, 1200, "u2", 65535),
        (29315, 29400, "u2", 0),
        (-500, -420, "i2", -32768),
        (20.5, 21.0, "f4", np.nan),
        (0.001, 0.002, "f4", -9999),
        (1e6, 2e6, "f8", -1.7e308),
        (3.0, 4.0, "f4", np.inf),
    ],
)
def test_fill_values_and_hot_pixels_cost_no_contrast(ground, thing, dtype, fill):
    samples = scene(ground, thing, dtype)
    samples[:, :10] = fill
    samples[3:6, 50:53] = samples[-1] = 30000
    pixels = to_8_bits(samples, shared_range([extremes_of(samples)]))
    assert 0 < pixels[40, 50] < 50 < 200 < pixels[20, 30] < 255


def test_a_stated_no_data_value_is_black_and_does_not_count():
    samples = scene(1000, 1200)
    samples[:, :10] = 50000
    pixels = decode(tiff(samples[..., None].astype("f4"), no_data="50000"), "")[..., 0]
    assert (pixels[0, 0], pixels[20, 30] - pixels[40, 50] > 150) == (0, True)


@pytest.mark.parametrize("value", [0, 7, -3, np.nan])
def test_a_blank_image_has_a_range(value):
    low, high = shared_range([extremes_of(np.full((1, 1), value, "f4"))])
    assert low < high


def test_full_range_photographs_keep_their_top_byte(tmp_path):
    dataset = dataset_of(tmp_path, [encoded(PHOTO.astype("u2") * gain, ".png") for gain in (257, 100)], ".png")
    assert dataset.summary.sample_range == FULL_16_BITS
    every = np.arange(65536, dtype="u2")
    np.testing.assert_array_equal(to_8_bits(every, FULL_16_BITS), every >> 8)


def test_one_scaling_reaches_shards_caches_and_the_yolo_folder(tmp_path):
    images = [encoded(scene(1000 + index, thing), ".png") for index, thing in enumerate((1100, 1100, 1200))]
    source = dataset_of(tmp_path / "source", [*images, saved(PHOTO, "PNG")], ".png")
    assert source.summary.sample_range == (975, 1225)
    assert "975 is black and 1225 is white" in invoke("data", "inspect", source.location).stdout
    invoke("data", "shard", source.location, tmp_path / "shards")

    def seen():
        shards = open_dataset(str(tmp_path / "shards"))
        split, yolo = DecodedSplit(shards, "train", 64), CachedYolo(shards)
        files = [cv2.imread(file)[..., ::-1] for file in sorted(yolo.data_yaml.parent.glob("images/train/*"))]
        np.testing.assert_array_equal(split.mapped()[:, :48], files)
        np.testing.assert_array_equal(files[2], PHOTO)
        return split.sample_range, [file[20, 30, 0] for file in files[:2]]

    assert seen() == ((975, 1225), [128, 230])
    manifest = json.loads((file := tmp_path / "shards/manifest.json").read_text())
    del manifest["summary"]["sample_range"]
    file.write_text(json.dumps(manifest))
    assert seen() == (FULL_16_BITS, [4, 4])


def test_images_in_other_units_are_named(tmp_path):
    images = [encoded(each, ".tif") for each in (scene(0.2, 0.8, "f4"), scene(100, 4000))]
    (note,) = (note for note in dataset_of(tmp_path, images, ".tif").summary.notes if "nearly flat" in note.what)
    assert [example[-5:] for example in note.examples] == ["0.tif"]


def test_enhance_does_or_names_every_picture(tmp_path):
    frames = {"save_all": True, "append_images": [Image.fromarray(PHOTO[::-1])]}
    done = {
        "a.avif": saved(PHOTO, "AVIF"),
        "frame001": saved(PHOTO, "JPEG"),
        "b.pgm": encoded(scene(9, 99), ".pgm"),
    }
    named = {"c.HEIC": HEIC, "d.dng": saved(PHOTO, "TIFF"), "e.mp4": b"?", "f.gif": saved(PHOTO, "GIF", **frames)}
    others = {"a.txt": "GIFTS", "a.json": "{}", "a.xml": "<a/>", "a.bin": struct.pack("3f", 1, 2, 3)}
    source = write_files(tmp_path / "in", done | named | others)
    result = invoke("enhance", source, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert {name for name in done | named | others if f"/{name}:" in result.stderr} == set(named)
    assert {file.stem for file in (tmp_path / "out/images").iterdir()} == {*done, "f.gif"}
    assert np.ptp(cv2.imread(tmp_path / "out/images/b.pgm.png")) > 50
