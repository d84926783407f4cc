"""Thin adapters that say when: for Lightning's Trainer, Fabric, Hugging Face's Trainer and a plain loop."""
