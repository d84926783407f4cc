"""Fine-tuning a pretrained language model at a rate that harms it, with and without a relative cap."""
