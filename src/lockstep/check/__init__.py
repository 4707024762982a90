"""`lockstep check`: whether gradient sync can be trusted on this machine or cluster."""
