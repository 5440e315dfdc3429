"""`rankgroup run`: an unchanged torch.distributed script, on the "rankgroup" backend."""
