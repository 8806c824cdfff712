"""Convolutions as implicit GEMMs, with BatchNorm and activation in the prologue and the epilogue."""
