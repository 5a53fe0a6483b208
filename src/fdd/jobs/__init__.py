"""The implementation of each command: loops that apply a `Restorer` to files."""
