# FSDP2: everything is sharded within a node, and replicated across nodes.
backend: fsdp
