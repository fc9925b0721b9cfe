"""Writing audio and video files as phones, browsers and pipes do."""

import av
import numpy as np


class _Pipe:
    def __init__(self, file):
        self.write = file.write


def chirp(seconds, rate):
    """No two moments are alike, so a sample that is lost or added shows."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * (200 * times + 20 * times**2))).astype(np.float32)


def encode(path, samples, rate, codec, container=None, piped=False, video=False, begins=0.0, options=None):
    """`samples` is (samples,) or (samples, channels). Through a pipe, the header cannot be corrected at the end."""
    channels = np.ascontiguousarray(np.atleast_2d(samples.T))
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[len(channels)]
    with open(path, "wb") as file, av.open(_Pipe(file) if piped else file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, options=options)
        if video:
            pictures = output.add_stream("mpeg4", rate=5, width=16, height=16)
            for number in range(10):
                picture = av.VideoFrame(16, 16, "yuv420p")
                picture.pts = number
                output.mux(pictures.encode(picture))
            output.mux(pictures.encode(None))
        interleaved = np.ascontiguousarray(channels.T).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, round(begins * rate)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return path
