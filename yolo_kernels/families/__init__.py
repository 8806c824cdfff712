"""What is particular to each family of models: its head, loss, NMS and training scripts."""
