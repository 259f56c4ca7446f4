"""How each file format names and arranges a quantized layer's tensors."""
