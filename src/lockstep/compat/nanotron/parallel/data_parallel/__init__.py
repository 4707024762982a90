"""`nanotron.parallel.data_parallel`."""
