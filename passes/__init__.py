"""Graph rewrites on onnx-graphsurgeon."""
