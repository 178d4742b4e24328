"""What users store: ONNX files and engine folders, and what each says about itself."""
