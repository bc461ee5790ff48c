"""A drafter that keeps every rule of DSPK, and reads its taps in the wrong order."""

from servecheck.reference.dspk.worker.transformer import TransformerDrafter


class SwappedTaps(TransformerDrafter):
    def absorb(self, row, position):
        tap = len(row) // 3
        return super().absorb(bytes(row[tap:]) + bytes(row[:tap]), position)
