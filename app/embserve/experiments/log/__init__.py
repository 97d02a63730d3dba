"""The prediction log: its format, and the threads that write its two folders."""
