"""The dataset formats that are read. To add one, write a `Reader` and list it here."""

from aro_datasets.readers.coco import CocoReader
from aro_datasets.readers.listing import Reader
from aro_datasets.readers.voc import VocReader
from aro_datasets.readers.yolo.reader import YoloReader

READERS: list[Reader] = [YoloReader(), VocReader(), CocoReader()]
"""Of several that recognise a place, the first that finds labels there reads it."""

EXPECTED = (
    "Expected YOLO (images and their .txt files), COCO (a JSON file with images and categories), "
    "Pascal VOC (images and their XML files), or shards (a manifest.json)."
)
