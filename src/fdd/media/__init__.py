"""Finding, reading and writing image and video files, and converting between in-memory image types."""
