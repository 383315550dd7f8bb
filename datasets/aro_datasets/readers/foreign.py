"""Names the formats and image types that are not read."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from aro_datasets.decoding.file_types import (
    COMMON_IMAGE_SUFFIXES,
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    VIDEO_SUFFIXES,
    is_sidecar,
    unreadable_type,
)
from aro_datasets.errors import AroError
from aro_datasets.readers.checks import Findings
from aro_datasets.readers.files import files_under
from aro_datasets.readers.split_names import IMAGE_FOLDERS, split_named
from aro_datasets.text import read_start

_SAMPLED = 40
_CONVERT = "Export or convert the labels to COCO, YOLO or Pascal VOC."
_NUMBER = r"-?[\d.]+(?:e[-+]?\d+)?"

# Each format with patterns that the start of its file must all match, in lower case. The first to fit is taken.
_JSON = {
    "LabelMe JSON": ('"shapes"', '"(imagepath|shape_type|flags|points)"'),
    "VGG Image Annotator (VIA) JSON": ('"(_via_[a-z_]+|shape_attributes|file_attributes)"',),
    "Label Studio JSON": ('"(from_name|rectanglelabels|polygonlabels|original_width|completed_by)"',),
    "CreateML JSON": ('"coordinates"', '"annotations?"', '"(image|imagefilename|imageurl)"'),
    "Supervisely JSON": ('"(classtitle|geometrytype)"|"classes".*"shape"|\\A(?=.*"tags")(?=.*"size").*"objects"',),
    "Datumaro JSON": ('"items"', '"(label_id|categories)"'),
    "Labelbox JSON": ('"(data_row|datarow id|labeled data)"',),
    "VoTT JSON": ('"assets?"', '"regions"'),
    "BDD100K (Scalabel) JSON": ('"box2d"',),
    "V7 Darwin JSON": ('"bounding_box"', '"annotations"'),
    "a SageMaker Ground Truth manifest": ('"source-ref"',),
    "ODGT or ODVG lines": ('"(gtboxes|grounding)"|"detection".*"instances"',),
    "Hugging Face image metadata": ('"file_name"', '"objects"'),
    "Ultralytics NDJSON": (r'"type":\s*"dataset"',),
    "GeoJSON": ('"featurecollection"',),
    "a COCO results list, without images and categories": (r"\A\s*\[", '"image_id"', '"bbox"'),
}
_XML = {
    "CVAT XML": ("<annotations[ >]", "<(image|track|meta)[ >]"),
    "LabelMe XML": ("<annotation[ >]", "<pt[ />]", r"\A(?!.*<bndbox)"),
    "dlib (imglab) XML": ("<dataset[ >]", "<images>"),
    "HRSC XML": ("<hrsc_image",),
}
_CSV = {
    "VGG Image Annotator (VIA) CSV": ("region_shape_attributes",),
    "Label Studio CSV": ("rectanglelabels",),
    "VIAME CSV": ("detection or track-id",),
    "Open Images CSV": ("imageid", "labelname"),
    "TensorFlow CSV": ("filename", "class", "xmin"),
    "a CSV table of boxes": (
        r"\b(x_?min|x_?1|bbox\w*|x_?cent(er|re)|left\W+top|x\W+y\W+w(idth)?)\b"
        rf'|\.(jpe?g|png|bmp|tiff?|webp)"?([,;\t][^,;\t\n]*){{0,3}}([,;\t] ?{_NUMBER}){{4}}',
    ),
    "a CSV table of image classes": (r"\A[^\n]*(file|image)[^\n]*\n[^\n]*\.(jpe?g|png)",),
}
_TEXT = {
    "DOTA text": (rf"\A\s*(imagesource:|gsd:|({_NUMBER}[ \t]+){{8}}(?!nan|inf)[a-z])",),
    "KITTI text": (rf"\A\s*[a-z]\S*( +{_NUMBER}){{14,15}} *(\r|\n|\Z)",),
    "VisDrone text": (r"\A\s*\d+,\d+,([2-9]|\d\d+),\d+,[01],\d+,\d,\d,? *(\r|\n|\Z)",),
    "MOTChallenge text": (rf"\A\s*[1-9]\d*,-?\d+(,{_NUMBER}){{2}},([2-9]|[1-9]\d+)[\d.]*(,{_NUMBER}){{4,5}}\s",),
    "Keras YOLO text": (r"\A[^\n]+\.(jpe?g|png) +\d+,\d+,\d+,\d+,\d+",),
    "WIDER FACE text": (r"\A[^\n]+\.jpg\s+\d+\s*\n\d+ \d+ \d+ \d+",),
    "text with class names and pixels": (r"\A\s*[a-z][a-z_ -]*( +\d+[\d.]*){3} +[1-9]\d+[\d.]* *(\r|\n|\Z)",),
}
_BY_CONTENT: dict[str, Mapping[str, tuple[str, ...]]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".manifest", ".odgt", ".geojson"), _JSON),
    **dict.fromkeys((".csv", ".tsv"), _CSV),
    ".xml": _XML,
    ".txt": _TEXT,
}
_BY_SUFFIX = {
    **dict.fromkeys((".tfrecord", ".tfrecords", ".record"), "a TFRecord file"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet"),
    **dict.fromkeys((".h5", ".hdf5"), "an HDF5 file"),
    ".mat": "a MATLAB file",
    ".rec": "a RecordIO file",
    ".arrow": "an Arrow table",
    ".parquet": "a Parquet table without a manifest.json of ours",
}
_ARCHIVES = {
    ".zip": "zip",
    ".7z": "7z",
    ".rar": "RAR",
    ".gz": "gzip",
    ".bz2": "bzip2",
    ".xz": "xz",
    ".zst": "zstd",
}
_MASK_FOLDER = re.compile(r"mask|^seg|^gt|ground.?truth|^labels?$|^ann|trimap")


def label_format(file: Path) -> str | None:
    """Names the format of a label file that we do not read, or returns None."""
    suffix = file.suffix.lower()
    if suffix not in _BY_CONTENT:
        return _BY_SUFFIX.get(re.sub(r"-\d+-of-\d+$", "", suffix))
    start = read_start(file).lower()
    formats = _BY_CONTENT[suffix].items()
    return next((name for name, signs in formats if all(re.search(sign, start, re.S) for sign in signs)), None)


def other_labels(files: list[Path]) -> str | None:
    """Returns a message about the first of `files` that holds labels in another format."""
    for file in _sample(files):
        if name := label_format(file):
            return f"{file} is {name}, which is not read. {_CONVERT}"
    return None


def refuse_other_labels(files: list[Path]) -> None:
    if message := other_labels(files):
        raise AroError(message)


def other_input(files: list[Path]) -> str | None:
    """Says what files that make no dataset are instead, with the remedy."""
    return (
        other_labels([file for file in files if file.suffix.lower() in _BY_CONTENT])
        or _masks(_images(files))
        or other_labels(files)
        or next(filter(None, map(_not_an_image, files)), None)
    )


def unlabelled_images(files: list[Path]) -> str | None:
    """Returns a message about images among which no format was recognised."""
    images = _images(files)
    stems = {image.stem for image in images}
    for file in files:
        if file.stem in stems and file.suffix.lower() in _BY_CONTENT and read_start(file).strip():
            return f"{file} is named as an image is, but is in no format that is read. {_CONVERT}"
    names = sorted({image.parent.name for image in images})
    classes = [name for name in names if not split_named(name) and name.lower() not in IMAGE_FOLDERS]
    if len(classes) > 1:
        return (
            f"It has folders of images ({', '.join(classes[:3])}) and no labels, as for classification. "
            "A detector needs boxes: draw them, and export COCO, YOLO or Pascal VOC."
        )
    return (
        f"It has images, such as {images[0]}, and no labels. Add them in COCO, YOLO or Pascal VOC."
        if images
        else None
    )


def images_under(folder: Path, findings: Findings) -> list[Path]:
    """Lists a folder's images. Unreadable types, videos and second files of one image are noted and left out."""
    found = [(file, file.suffix.lower()) for file in files_under(folder, MEDIA_SUFFIXES) if not is_sidecar(file)]
    common: set[Path] = set()
    if any(suffix not in COMMON_IMAGE_SUFFIXES for _, suffix in found):
        common = {file.with_suffix("") for file, suffix in found if suffix in COMMON_IMAGE_SUFFIXES}
    images = []
    for file, suffix in found:
        if suffix in VIDEO_SUFFIXES:
            findings.note("videos, left out until their frames are saved as images", file)
        elif suffix not in IMAGE_SUFFIXES:
            kind = unreadable_type(b"", file.name)
            findings.note(f"files left out, since {kind} is not read; convert them to PNG or JPEG", file)
        elif suffix not in COMMON_IMAGE_SUFFIXES and file.with_suffix("") in common:
            findings.note("images left out, since one of a more common type has the same name", file)
        else:
            images.append(file)
    return images


def _sample(files: list[Path]) -> Iterator[Path]:
    """Yields a few files of each suffix from each folder, since any one may be empty."""
    taken: Counter[tuple[Path, str]] = Counter()
    for file in files:
        taken[key := (file.parent, file.suffix.lower())] += 1
        if taken[key] <= _SAMPLED:
            yield file


def _not_an_image(file: Path) -> str | None:
    suffix = file.suffix.lower()
    if kind := "tar" if re.search(r"\.(tgz|tar(\.\w+)?)$", file.name.lower()) else _ARCHIVES.get(suffix):
        return f"{file} is a {kind} archive. Unpack it, and give the folder."
    if suffix in VIDEO_SUFFIXES:
        return f"{file} is a video. Save its frames as images, and label those."
    kind = unreadable_type(b"", file.name)
    return kind and f"{file} is {kind}, which is not read. Convert the images to PNG or JPEG."


def _masks(images: list[Path]) -> str | None:
    def is_mask(image: Path) -> bool:
        folders = (name for name in image.parts[-3:-1] if not split_named(name))
        named = re.search(r"[_.-](mask|seg|gt|labelids)$", image.stem.lower())
        return bool(named) or any(_MASK_FOLDER.search(name.lower()) for name in folders)

    masks = list(filter(is_mask, images))
    if masks and len(masks) < len(images):
        return f"{masks[0].parent} holds segmentation masks, which are not read. {_CONVERT}"
    return None


def _images(files: list[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
