"""`Tensor` and the autograd tape."""
