"""Horovod's API on rankgroup's operations. `integrations.horovod` exports it. Nothing here imports Horovod."""
