/* The engine for x86-64 with AVX2. engine.h says what each primitive does. */
#include "scalar.h"

#ifdef HAVE_X86_ENGINES
#include <immintrin.h>

#define ENTRY __attribute__((target("avx2,f16c,bmi,bmi2,popcnt")))
#define KERNEL static inline __attribute__((always_inline)) ENTRY
#define ENGINE engine_avx2

#include "avx2.h"

#define ids_valid pairs_differ

KERNEL __m256 load_halves(const uint16_t *halves) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves)); }

KERNEL __m256 read_eight_logits(const uint16_t *halves, float *logits) {
    __m256 these = load_halves(halves);
    _mm256_storeu_ps(logits, these);
    return _mm256_cmp_ps(these, load_halves(halves + 1), _CMP_GE_OQ);
}

KERNEL bool read_logits(const uint16_t *halves, uint32_t count, float *logits) {
    if (count < 9) return scalar_read_logits(halves, count, logits);
    __m256 ordered = read_eight_logits(halves + count - 9, logits + count - 9);
#pragma GCC unroll 8
    for (size_t rank = 0; rank < count - 9; rank += 8)
        ordered = _mm256_and_ps(ordered, read_eight_logits(halves + rank, logits + rank));
    _mm256_storeu_ps(logits + count - 8, load_halves(halves + count - 8));
    return (_mm256_movemask_ps(ordered) == 0xFF) & finite_half(halves[0]) & finite_half(halves[count - 1]);
}

KERNEL void keys_of_scores(const Priority *scores, uint32_t slots, uint32_t *keys) {
    for (size_t first = 0; first < slots; first += 32) {
        for (size_t slot = first; slot < first + 32; slot += 8) {
            __m256 high_words = _mm256_shuffle_ps((__m256)load(scores + slot), (__m256)load(scores + slot + 4), 0xDD);
            _mm256_storeu_si256((__m256i *)(keys + slot), _mm256_permute4x64_epi64((__m256i)high_words, 0xD8));
        }
    }
}

KERNEL __m256i lowest_of_32(const uint32_t *keys, __m256i less) {
    return _mm256_min_epu32(
        _mm256_min_epu32(_mm256_add_epi32(load(keys), less), _mm256_add_epi32(load(keys + 8), less)),
        _mm256_min_epu32(_mm256_add_epi32(load(keys + 16), less), _mm256_add_epi32(load(keys + 24), less)));
}

/* Each round finds the lowest key above the one found last. It subtracts that floor from every key, so that smaller
   keys wrap around to huge unsigned values, and takes the minimum. */
KERNEL void lowest_keys(const uint32_t *restrict keys, uint32_t slots, uint32_t n, uint32_t *restrict found) {
    __m256i less = _mm256_setzero_si256(); /* minus the floor */
    do {
        __m256i lowest = lowest_of_32(keys, less);
        for (size_t slot = 32; slot < slots; slot += 32) lowest = _mm256_min_epu32(lowest, lowest_of_32(keys + slot, less));
        lowest = _mm256_min_epu32(lowest, _mm256_permute2x128_si256(lowest, lowest, 1));
        lowest = _mm256_min_epu32(lowest, _mm256_shuffle_epi32(lowest, 0x4E));
        lowest = _mm256_min_epu32(lowest, _mm256_shuffle_epi32(lowest, 0xB1));
        lowest = _mm256_sub_epi32(lowest, less);
        *found++ = (uint32_t)_mm256_cvtsi256_si32(lowest);
        less = ~lowest;
    } while (--n);
}

KERNEL uint64_t mask_up_to(const uint32_t *keys, __m256i limit) {
    __m256i low = _mm256_packs_epi32(_mm256_cmpgt_epi32(load(keys), limit), _mm256_cmpgt_epi32(load(keys + 8), limit));
    __m256i high = _mm256_packs_epi32(_mm256_cmpgt_epi32(load(keys + 16), limit), _mm256_cmpgt_epi32(load(keys + 24), limit));
    __m256i above = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    return ~(uint32_t)_mm256_movemask_epi8(above);
}

KERNEL uint32_t slots_up_to(const uint32_t *keys, uint32_t slots, uint32_t limit, uint32_t *found) {
    __m256i limits = _mm256_set1_epi32((int)limit);
    uint32_t count = 0;
    for (uint32_t first = 0; first < slots; first += 64) {
        uint64_t mask = mask_up_to(keys + first, limits);
        if (first + 32 < slots) mask |= mask_up_to(keys + first + 32, limits) << 32;
        uint32_t *next = found + count;
        count += (uint32_t)_mm_popcnt_u64(mask);
        /* Always write four entries at a time: the surplus is cheaper than a mispredicted branch. */
        do {
            for (int each = 0; each < 4; each++, mask = _blsr_u64(mask)) *next++ = first + (uint32_t)_tzcnt_u64(mask);
        } while (mask);
    }
    return count;
}

#include "engine.h"
#endif
