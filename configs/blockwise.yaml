# E4M3 with 128x128 blocks for weights, and 1x128 for inputs and gradients.
recipe:
  name: blockwise
  power_of_two: true
