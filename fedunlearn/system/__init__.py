"""This machine and this process: devices, memory, threads, child programs, logging and users' code."""
