# 48 generated clips of moving shapes in daylight. The split goes by file name, so every machine holds out the same 12.
source: demo
holdout: 0.18
holdout_group: '[^/]+$'
