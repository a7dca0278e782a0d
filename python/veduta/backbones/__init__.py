"""Pretrained networks as one more source of cells. ONNX Runtime runs them."""
