"""What is known of each parameter: its record, its master weight and its placement."""
