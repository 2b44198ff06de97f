"""The check that a checkpoint's tensors match the model, whichever code loads them."""
