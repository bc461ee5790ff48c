/* The primitives of engine.h in plain C. The SIMD engines use them too, for records shorter than one vector. */
#ifndef SERVECHECK_SCALAR_H
#define SERVECHECK_SCALAR_H

#include "state.h"

static inline bool scalar_ids_valid(Work *work, const uint16_t *ids, uint32_t count, uint32_t experts) {
    uint64_t *restrict seen = work->seen, stamp = ++work->stamp;
#pragma GCC unroll 4
    for (size_t rank = 0; rank < count; rank++) {
        if (ids[rank] >= experts || seen[ids[rank]] == stamp) return false;
        seen[ids[rank]] = stamp;
    }
    return true;
}

/* Converts fp16 to float. Infinity and NaN become finite numbers of 65536 or more, so check `finite_half` too. */
static inline float widen(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFu, bits = (magnitude << 13) + (112u << 23);
    float value;
    memcpy(&value, &bits, sizeof value);
    if (magnitude < 0x400) value = (float)magnitude * 0x1p-24f;
    return half & 0x8000u ? -value : value;
}

static inline bool finite_half(uint16_t half) { return (half & 0x7C00u) != 0x7C00u; }

static inline bool scalar_read_logits(const uint16_t *halves, uint32_t count, float *logits) {
    bool good = finite_half(halves[0]) && finite_half(halves[count - 1]);
    for (size_t rank = 0; rank < count; rank++) logits[rank] = widen(halves[rank]);
    for (size_t rank = 1; rank < count; rank++) good &= logits[rank - 1] >= logits[rank];
    return good;
}

#endif
