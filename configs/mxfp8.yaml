# E4M3 with one power-of-two scale per 32 elements. Native on sm_100 and sm_120.
recipe:
  name: mxfp8
