"""What a traced step gets in place of the functions of libraries and of Python itself."""
