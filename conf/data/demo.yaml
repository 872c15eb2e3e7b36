# 48 generated clips of moving shapes in daylight. Holding out by file name gives every machine the same split.
source: demo
holdout: 0.25
holdout_group: '[^/]+$'
