"""The layers that race.py times. They come from well-known networks."""

Convolution = tuple[int, list[int], int, int, int, int, int, int]

# name: (input channels, input size, output channels, window, stride, pad, dilation, groups)
CONVOLUTIONS: dict[str, Convolution] = {
    "dense/stem-7x7-s2": (3, [224, 224], 64, 7, 2, 3, 1, 1),
    "dense/1x1-64-256": (64, [56, 56], 256, 1, 1, 0, 1, 1),
    "dense/1x1-512-128": (512, [28, 28], 128, 1, 1, 0, 1, 1),
    "dense/1x1-512-1024-s2": (512, [28, 28], 1024, 1, 2, 0, 1, 1),
    "dense/1x1-1024-256": (1024, [14, 14], 256, 1, 1, 0, 1, 1),
    "dense/1x1-512-2048": (512, [7, 7], 2048, 1, 1, 0, 1, 1),
    "dense/3x3-64": (64, [56, 56], 64, 3, 1, 1, 1, 1),
    "dense/3x3-128": (128, [28, 28], 128, 3, 1, 1, 1, 1),
    "dense/3x3-128-s2": (128, [56, 56], 128, 3, 2, 1, 1, 1),
    "dense/3x3-256": (256, [14, 14], 256, 3, 1, 1, 1, 1),
    "dense/3x3-512": (512, [7, 7], 512, 3, 1, 1, 1, 1),
    "dense/3x3-256-dilated": (256, [17, 17], 256, 3, 1, 2, 2, 1),
    "dense/5x5-64-192": (64, [27, 27], 192, 5, 1, 2, 1, 1),
    "dense/13x13-32": (32, [48, 48], 32, 13, 1, 6, 1, 1),
    "dense/3x3x3-32": (32, [8, 28, 28], 32, 3, 1, 1, 1, 1),
    "grouped/3x3-256-g32": (256, [28, 28], 256, 3, 1, 1, 1, 32),
    "grouped/depthwise-3x3": (144, [56, 56], 144, 3, 1, 1, 1, 144),
    "grouped/depthwise-3x3-s2": (96, [112, 112], 96, 3, 2, 1, 1, 96),
    "grouped/depthwise-7x7": (384, [14, 14], 384, 7, 1, 3, 1, 384),
}

# Odd sizes and channel counts, which show whether the cost model holds away from the table above.
OTHER_CONVOLUTIONS: dict[str, Convolution] = {
    "dense/alexnet-11x11-s4": (3, [227, 227], 96, 11, 4, 0, 1, 1),
    "dense/inception-3x3-32": (32, [149, 149], 32, 3, 1, 0, 1, 1),
    "dense/inception-3x3-80-192": (80, [73, 73], 192, 3, 1, 0, 1, 1),
    "dense/inception-5x5-48-64": (48, [35, 35], 64, 5, 1, 2, 1, 1),
    "dense/inception-3x3-288-s2": (288, [35, 35], 384, 3, 2, 0, 1, 1),
    "dense/mobilenet-1x1-24-144": (24, [56, 56], 144, 1, 1, 0, 1, 1),
    "dense/efficientnet-1x1-480-80": (480, [15, 15], 80, 1, 1, 0, 1, 1),
    "dense/hrnet-3x3-48": (48, [96, 72], 48, 3, 1, 1, 1, 1),
    "dense/yolo-3x3-80-160-s2": (80, [52, 76], 160, 3, 2, 1, 1, 1),
    "dense/deeplab-3x3-dilated-6": (320, [33, 33], 256, 3, 1, 6, 6, 1),
    "grouped/regnet-3x3-168-g7": (168, [29, 29], 168, 3, 1, 1, 1, 7),
    "grouped/efficientnet-depthwise-5x5": (240, [30, 30], 240, 5, 1, 2, 1, 240),
}

# name: (channels, input size, cuDNN's pooling mode, window, stride, pad)
POOLS = {
    "pool/max-3x3-s2": (64, [112, 112], 3, 3, 2, 1),
    "pool/max-2x2-s2": (128, [56, 56], 3, 2, 2, 0),
    "pool/average-3x3": (288, [35, 35], 1, 3, 1, 1),
    "pool/average-global": (2048, [7, 7], 1, 7, 1, 0),
}

# name: (channels, input size)
LRNS = {"lrn/96": (96, [55, 55]), "lrn/256": (256, [27, 27])}
BATCH_NORMS = {"norm/256": (256, [56, 56]), "norm/1024": (1024, [14, 14])}
