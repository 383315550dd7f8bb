# Needs the ultralytics extra on every node that trains.
trainer: ultralytics
epochs: 100
budget: 40
slots: 4
space:
  model: [yolo26s.pt, yolo26m.pt]  # Pretrained. A .yaml trains from scratch.
