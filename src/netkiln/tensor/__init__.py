"""`Tensor` and `Variable`: traced values with named axes and masks."""
