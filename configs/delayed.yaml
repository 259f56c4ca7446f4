# One scale per tensor, from earlier steps, with the guard. This is the default.
recipe:
  name: delayed
  formats: hybrid  # E5M2 gradients; e4m3 for E4M3 throughout
  margin: 1
  amax_rule: max  # or most_recent
  guard: true
