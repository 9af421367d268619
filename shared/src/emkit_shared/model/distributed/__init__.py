"""Multi-process runs under torchrun: the process group, and FSDP2 sharding for `--split-model`."""
