# Four-bit elements with one E4M3 scale per 16. Native on sm_100 and sm_120.
recipe:
  name: nvfp4
  square_weight_blocks: true
  stochastic_rounding: true
  hadamard: true
  global_scaling: delayed  # or current
# The published recipe leaves about 15% of the layers, mostly the last, in high precision.
# exclude: ["model.blocks.1.attention.o_proj", "model.blocks.1.mlp.down_proj"]
