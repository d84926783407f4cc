"""A conditional GAN on MNIST: a two-scale patch critic under lazy R1, and a generator under the path length penalty."""
