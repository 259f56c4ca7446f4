# One scale per tensor, from the tensor itself.
recipe:
  name: current
  formats: hybrid  # E5M2 gradients; e4m3 for E4M3 throughout
