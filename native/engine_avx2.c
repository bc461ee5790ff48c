/* The engine for x86-64 with AVX2. engine.h says what each primitive does. */
#include "scalar.h"

#ifdef HAVE_AVX2_ENGINE
#include <immintrin.h>

#define ENTRY __attribute__((target("avx2,f16c,bmi,bmi2,popcnt")))
#define KERNEL static inline __attribute__((always_inline)) ENTRY
#define ENGINE engine_avx2

KERNEL __m256i load(const void *address) { return _mm256_loadu_si256((const __m256i *)address); }
KERNEL __m256 load_halves(const uint16_t *halves) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves)); }

/* Compares `turned`, a turn of one vector within its halves, with both halves of the later vectors. */
KERNEL __m256i meet(__m256i equal, __m256i turned, int turn, int own, int vectors, const __m256i *ids, const __m256i *swapped) {
    if (turn >= 1 && turn <= 4) equal |= _mm256_cmpeq_epi16(turned, ids[own]);
    if (turn <= 4) equal |= _mm256_cmpeq_epi16(turned, swapped[own]);
#pragma GCC unroll 4
    for (int other = own + 1; other < vectors; other++)
        equal |= _mm256_cmpeq_epi16(turned, ids[other]) | _mm256_cmpeq_epi16(turned, swapped[other]);
    __asm__("" : "+x"(equal)); /* or the compiler gathers all the comparisons first, and runs out of registers */
    return equal;
}

/* Every id against every other, in registers: half the time of marking them in a table. */
KERNEL bool vectors_valid(const uint16_t *record, uint32_t count, uint32_t experts, int vectors) {
    const __m256i lanes = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m256i ids[4], swapped[4], highest = ids[vectors - 1] = load(record + count - 16);
#pragma GCC unroll 4
    for (int each = 0; each < vectors - 1; each++) highest = _mm256_max_epu16(highest, ids[each] = load(record + 16 * each));
    if (count % 16) { /* the last vector overlaps the one before: put ids that no expert has in those lanes */
        __m256i overlap = _mm256_cmpgt_epi16(_mm256_set1_epi16((short)(16 - count % 16)), lanes);
        ids[vectors - 1] = _mm256_blendv_epi8(ids[vectors - 1], ~lanes, overlap);
    }
#pragma GCC unroll 4
    for (int each = 0; each < vectors; each++) swapped[each] = _mm256_permute4x64_epi64(ids[each], 0x4E);
    __m256i bad = _mm256_subs_epu16(highest, _mm256_set1_epi16((short)(experts - 1)));
#pragma GCC unroll 4
    for (int own = 0; own < vectors; own++) {
#define TURN(turn) bad = meet(bad, _mm256_alignr_epi8(ids[own], ids[own], 2 * turn), turn, own, vectors, ids, swapped)
        TURN(0), TURN(1), TURN(2), TURN(3), TURN(4), TURN(5), TURN(6), TURN(7);
    }
    return _mm256_testz_si256(bad, bad);
}

KERNEL bool ids_valid(Work *work, const uint16_t *ids, uint32_t count, uint32_t experts) {
    if (count < 16 || count > 64 || experts > UINT16_MAX - 16) return scalar_ids_valid(work, ids, count, experts);
    if (count > 48) return vectors_valid(ids, count, experts, 4);
    if (count > 32) return vectors_valid(ids, count, experts, 3);
    return count > 16 ? vectors_valid(ids, count, experts, 2) : vectors_valid(ids, count, experts, 1);
}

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

KERNEL __m256i lowest_of_32(const uint32_t *keys, __m256i floor) {
    return _mm256_min_epu32(
        _mm256_min_epu32(_mm256_sub_epi32(load(keys), floor), _mm256_sub_epi32(load(keys + 8), floor)),
        _mm256_min_epu32(_mm256_sub_epi32(load(keys + 16), floor), _mm256_sub_epi32(load(keys + 24), floor)));
}

/* Keys below the floor wrap round to the top, so each round finds the next one without changing any. */
KERNEL void lowest_among(const uint32_t *keys, uint32_t slots, uint32_t n, uint32_t *found) {
    __m256i floor = _mm256_setzero_si256();
    do {
        __m256i lowest = lowest_of_32(keys, floor);
        for (size_t slot = 32; slot < slots; slot += 32) lowest = _mm256_min_epu32(lowest, lowest_of_32(keys + slot, floor));
        lowest = _mm256_min_epu32(lowest, _mm256_permute2x128_si256(lowest, lowest, 1));
        lowest = _mm256_min_epu32(lowest, _mm256_shuffle_epi32(lowest, 0x4E));
        lowest = _mm256_min_epu32(lowest, _mm256_shuffle_epi32(lowest, 0xB1));
        *found++ = (uint32_t)_mm256_cvtsi256_si32(_mm256_add_epi32(floor, lowest));
        floor = _mm256_add_epi32(_mm256_add_epi32(floor, _mm256_set1_epi32(1)), lowest);
    } while (--n);
}

KERNEL void lowest_keys(const uint32_t *restrict keys, uint32_t slots, uint32_t n, uint32_t *restrict found) {
    if (slots == 32)
        lowest_among(keys, 32, n, found); /* the keys stay in registers */
    else
        lowest_among(keys, slots, n, found);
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
        /* Writing too many costs less than a mispredicted branch. */
        do {
            for (int each = 0; each < 4; each++, mask = _blsr_u64(mask)) *next++ = first + (uint32_t)_tzcnt_u64(mask);
        } while (mask);
    }
    return count;
}

#include "engine.h"
#endif
