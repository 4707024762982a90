"""Loading a dataset in steps that do not depend on the number of ranks."""
