"""The "rankgroup" backend of torch.distributed, and `as_process_group`."""
