"""`vidtune doctor`: checks that this machine trains correctly. docs/doctor.md describes it for users.

A check may crash or hang, so none runs in the process that prints the report:

1. `cli/doctor_verb.py` takes the list of checks from `checks`, and starts the job `jobs/doctor.py` twice: as one
   process, and then as several ranks.
2. The job performs the checks in order, and adds each one's `Finding` to a `Journal` in a temporary folder.
3. If the job ends early, the first check without a finding has failed. The verb records that, and starts the job again
   for the checks after it.
4. `report` prints the findings, with the versions and the hardware.

`checks`, `findings` and `report` import no torch. `machine`, `links`, `other_ranks` and `comparison` hold the checks
themselves, apart from the training, which is in `jobs/doctor_training.py`.
"""
