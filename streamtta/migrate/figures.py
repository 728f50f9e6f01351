"""This module recognises figures that were saved before streamtta put its name in them."""

import re

# Matplotlib wrote them at streamtta's default sizes. A PNG has 160 dpi, or 6,299 dots a metre, and
# is 1,520 px wide, or 1,064 px for a stress test. A PDF is 3.3 inches wide, and an SVG 9.5 inches.
_UNMARKED = re.compile(
    rb"\x89PNG.{8}IHDR\0\0(\x05\xf0|\x04\x28).{,40}Software\0Matplotlib.{,80}pHYs\0\0\x18\x9b"
    rb"|%PDF.*?/MediaBox \[ 0 0 237\.6 .*/Creator \(Matplotlib"
    rb'|<\?xml.{,300}<svg [^>]*width="684pt".{,800}Matplotlib',
    re.DOTALL,
)


def is_unmarked_figure(content: bytes) -> bool:
    return _UNMARKED.match(content) is not None
