"""For ``pytest -p``: registers the device, and has the product take it for CUDA."""

from sockeye_like.device import cuda
from test.second_device import NAME, autocast, cudnn, graphs, kernels

for part in (kernels, cudnn, autocast, graphs):
    part.register()
cuda.DEVICE_TYPE, cuda.AUTOCAST_KEY = NAME, autocast.KEY
