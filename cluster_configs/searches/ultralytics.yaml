# Needs the ultralytics extra on every node that trains.
trainer: ultralytics
model: yolo26s.pt  # Pretrained. yolo26s.yaml trains from scratch.
epochs: 100
budget: 40
slots: 4
space:
  nbs: {}  # Also search how often it updates, which matters on a small dataset.
