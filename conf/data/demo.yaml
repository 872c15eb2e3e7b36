# 48 generated clips of moving shapes in daylight. Going by file name holds out the same 12 on every machine.
source: demo
holdout: 0.18
holdout_group: '[^/]+$'
