"""Golden DSPK messages, replies, transport framing and conversations."""
