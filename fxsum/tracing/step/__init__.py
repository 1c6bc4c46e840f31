"""A training step past its forward pass: the loss, the backward pass and the optimizer."""
