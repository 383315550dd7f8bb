"""Using trained weights: prediction, evaluation and ONNX."""
