"""The pure graph that tracing records: symbolic sizes, layouts, values and nodes."""
