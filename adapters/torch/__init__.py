"""The torch.distributed backend: Gloo, and NCCL for CUDA tensors. Private."""
