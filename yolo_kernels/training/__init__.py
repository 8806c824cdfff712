"""What the programs in python/ are made of: training, scoring and export. It needs the `programs` extra."""
