"""Tiles, transforms, top-k and the wire format: functions of tensors, with no ``torch.distributed``."""
