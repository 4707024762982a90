"""What a run did at each step: its times, and its record, with the commands that read one."""
