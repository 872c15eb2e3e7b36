"""Model families behind one adapter interface, and the loading of their parts."""
