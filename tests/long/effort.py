"""How long the fuzzers and the soak run."""

import os

FUZZ_SECONDS = int(os.environ.get("WORKSHED_FUZZ_SECONDS", 30))
SOAK_SECONDS = int(os.environ.get("WORKSHED_SOAK_SECONDS", 600))
