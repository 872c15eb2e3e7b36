"""`start_ranks.py COUNT SCRIPT ARGUMENTS` runs a script on several ranks, which meet as a job's workers do."""

import os
import sys
import tempfile

from vidtune.launch.processes import run_ranks

if __name__ == "__main__":
    count, *command = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "VIDTUNE_RENDEZVOUS": f"file://{folder}/rendezvous"}
        environments = [
            os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(int(count))
        ]
        sys.exit(run_ranks([sys.executable, *command], environments, ()).status)
