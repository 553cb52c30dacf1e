"""The steps of training, their order, and what a checkpoint keeps of them."""
