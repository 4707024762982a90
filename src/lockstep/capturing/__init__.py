"""`lockstep.capture`. The folder has another name, which would otherwise hide the function."""
