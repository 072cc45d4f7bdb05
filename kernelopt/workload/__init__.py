"""Model inputs, and the draws of inputs and weights that they are checked on."""
