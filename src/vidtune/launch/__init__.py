"""Starts jobs and sweeps in child processes, on one node or under a cluster's launcher.

The process that you start never imports torch. So help and config errors appear at once, a crash costs only one job of
a sweep, and a notebook holds no GPU memory between jobs. This is what happens after `vidtune select=lora`:

1. `vidtune.cli` composes and validates the config, and calls `training.train`, as `vidtune.train` does from Python.
2. `training.train` returns at once if the run has finished. Otherwise it locks the run folder. Verbs other than `train`
   skip this step.
3. `launcher.run_job` writes the config and the verb to a temporary *job folder*, through which the parent and its
   children exchange everything. `processes.run_ranks` then starts `python -m vidtune.launch.worker JOB_FOLDER` once for
   each rank, with `RANK`, `LOCAL_RANK` and `WORLD_SIZE` set as torchrun would set them.
4. Each `worker` imports `vidtune.jobs.VERB`, and with it torch, and calls its `run(config)`. Rank 0 writes the return
   value to the job folder. A rank that fails writes its error message there instead.
5. The parent waits, passes on signals to stop, and ends the other ranks as soon as one fails. It then returns the job's
   answer, or raises the first error as a `UserError`. For a training job it also records the failure in result.json,
   unless the job has asked to be started again with other settings than those that vidtune chose for it.

Under torchrun or `accelerate launch`, which `cluster` detects, the command has already been started once for each rank.
Each of those processes then starts a single worker, and only rank 0 locks and prepares the run folder.

With `--multirun`, `sweep` hands over to Hydra, whose launcher takes each job through steps 2 to 5. The launcher in
`parallel_sweep` runs several jobs at once on one machine.
"""
