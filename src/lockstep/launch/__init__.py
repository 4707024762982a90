"""Starting ranks: as a job, or as a pool of workers."""
