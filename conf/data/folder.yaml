# Reads the videos, still images and folders of frames under data.path. Each has a .txt caption of the same name.
source: folder
