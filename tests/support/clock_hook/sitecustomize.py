"""Shifts the wall clock of a Python process that has this directory on its PYTHONPATH."""

import os
import time

OFFSET_NS = int(os.environ["WORKSHED_TEST_CLOCK_OFFSET"]) * 10**9
read_real_time_ns = time.time_ns

time.time_ns = lambda: read_real_time_ns() + OFFSET_NS
time.time = lambda: time.time_ns() / 10**9
