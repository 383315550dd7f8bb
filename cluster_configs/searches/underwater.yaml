# aro search cluster_configs/searches/underwater.yaml --data SRC --out RUN
model: wbi-yolosf-s
imgsz: 640
epochs: 100
budget: 50
space:
  optimizer: muon
  lr: {low: 1.0e-3, high: 2.0e-2}
  degrees: {high: 90}  # A camera that looks down at the seabed has no upright.
  nms_iou: {}
