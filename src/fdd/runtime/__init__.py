"""Infrastructure that all jobs share: devices, batches, weights files, atomic writes, threads and Ray."""
