"""Turns the IR into the steps and the memory plan of a native program."""
