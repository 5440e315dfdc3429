"""Each collective, send and recv: the handshake, the arithmetic and the algorithms."""
