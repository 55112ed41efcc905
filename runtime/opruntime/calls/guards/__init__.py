"""What a trace assumes of a call, and the steps with which later calls check it."""
