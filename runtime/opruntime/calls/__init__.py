"""`jit`: how a call is traced once, then recognised and replayed."""
