# The videos, stills and folders of frames under data.path, each beside a .txt caption of the same name.
source: folder
