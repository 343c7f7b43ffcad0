"""What every kernel is made of: formulas, the loops around them, and the arguments of a launch."""
