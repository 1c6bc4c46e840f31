"""What runs in place of torch's own functions.

Attention, recurrent layers and CUDA's autocast are fxsum's, so that no number depends on a device.
"""
