# E4M3 with one scale per row.
recipe:
  name: rowwise
  power_of_two: true
