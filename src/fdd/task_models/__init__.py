"""Task models from every source, behind one interface that takes RGB in [0, 1]."""
