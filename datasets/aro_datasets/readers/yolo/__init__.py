"""YOLO and darknet datasets."""
