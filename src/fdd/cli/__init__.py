"""The command line, with one module per command. PyTorch is imported only when a command runs."""
