# The videos under data.path, each beside a .txt caption of the same name.
source: folder
