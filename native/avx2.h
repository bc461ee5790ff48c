/* Code shared by the AVX2 and AVX-512 engines. The including file must define KERNEL first. */

KERNEL __m256i load(const void *address) { return _mm256_loadu_si256((const __m256i *)address); }

/* `turned` is vector `own`, rotated by `turn` lanes within each 128-bit half. Compares it with that vector itself and
   with all later ones, in both orders of their halves, and adds any equal lanes to `equal`. */
KERNEL __m256i meet(__m256i equal, __m256i turned, int turn, int own, int vectors, const __m256i *ids, const __m256i *swapped) {
    if (turn >= 1 && turn <= 4) equal |= _mm256_cmpeq_epi16(turned, ids[own]);
    if (turn <= 4) equal |= _mm256_cmpeq_epi16(turned, swapped[own]);
#pragma GCC unroll 4
    for (int other = own + 1; other < vectors; other++)
        equal |= _mm256_cmpeq_epi16(turned, ids[other]) | _mm256_cmpeq_epi16(turned, swapped[other]);
    __asm__("" : "+x"(equal)); /* stops the compiler from doing all comparisons first, which spills registers */
    return equal;
}

/* Whether the ids are in range and distinct. Comparing all pairs in registers takes half the time of a lookup table. */
KERNEL bool vectors_valid(const uint16_t *record, uint32_t count, uint32_t experts, int vectors) {
    const __m256i lanes = _mm256_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m256i ids[4], swapped[4], highest = ids[vectors - 1] = load(record + count - 16);
#pragma GCC unroll 4
    for (int each = 0; each < vectors - 1; each++) highest = _mm256_max_epu16(highest, ids[each] = load(record + 16 * each));
    if (count % 16) { /* the last vector overlaps the previous one, so fill the repeated lanes with unused ids */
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

KERNEL bool pairs_differ(Work *work, const uint16_t *ids, uint32_t count, uint32_t experts) {
    if (count < 16 || count > 64 || experts > UINT16_MAX - 16) return scalar_ids_valid(work, ids, count, experts);
    if (count > 48) return vectors_valid(ids, count, experts, 4);
    if (count > 32) return vectors_valid(ids, count, experts, 3);
    return count > 16 ? vectors_valid(ids, count, experts, 2) : vectors_valid(ids, count, experts, 1);
}

KERNEL void order(__m256i *low, __m256i *high) {
    __m256i lower = _mm256_min_epu32(*low, *high);
    *high = _mm256_max_epu32(*low, *high);
    *low = lower;
}

/* Steps of a bitonic sorting network. Element p is held in lane p / 4 of row p % 4, so most steps compare whole rows
   and need no shuffle. `turned` moves each lane's partner into that lane, and `upper` is the mask of the lanes that
   receive the larger key. */
#define MIRROR(a, b, turned, upper) do { \
        __m256i low = a, high = turned(b); \
        order(&low, &high); \
        a = _mm256_blend_epi32(low, high, upper), b = turned(_mm256_blend_epi32(high, low, upper)); \
    } while (0)
#define ACROSS(turned, upper) _Pragma("GCC unroll 4") for (int row = 0; row < 4; row++) { \
        __m256i low = rows[row], high = turned(low); \
        order(&low, &high); \
        rows[row] = _mm256_blend_epi32(low, high, upper); \
    }

KERNEL __m256i next_lane(__m256i keys) { return _mm256_shuffle_epi32(keys, 0xB1); }
KERNEL __m256i next_pair(__m256i keys) { return _mm256_shuffle_epi32(keys, 0x4E); }
KERNEL __m256i halves_reversed(__m256i keys) { return _mm256_shuffle_epi32(keys, 0x1B); }
KERNEL __m256i reversed(__m256i keys) { return _mm256_permutevar8x32_epi32(keys, _mm256_setr_epi32(7, 6, 5, 4, 3, 2, 1, 0)); }

KERNEL void down_rows(__m256i *rows) {
    order(rows, rows + 2), order(rows + 1, rows + 3);
    order(rows, rows + 1), order(rows + 2, rows + 3);
}

#define SORTS_SLOTS 1

KERNEL void sorted_slots(const uint32_t *keys, bool with_slots, uint32_t *sorted) {
    __m256i rows[4];
#pragma GCC unroll 4
    for (int row = 0; row < 4; row++) {
        __m256i slots = _mm256_add_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(8 * row));
        rows[row] = load(keys + 8 * row);
        if (with_slots) rows[row] = _mm256_andnot_si256(_mm256_set1_epi32(SLOT_STEP - 1), rows[row]) | slots;
    }
    down_rows(rows);
    order(rows + 1, rows + 2);
    MIRROR(rows[0], rows[3], next_lane, 0xAA);
    MIRROR(rows[1], rows[2], next_lane, 0xAA);
    down_rows(rows);
    MIRROR(rows[0], rows[3], halves_reversed, 0xCC);
    MIRROR(rows[1], rows[2], halves_reversed, 0xCC);
    ACROSS(next_lane, 0xAA);
    down_rows(rows);
    MIRROR(rows[0], rows[3], reversed, 0xF0);
    MIRROR(rows[1], rows[2], reversed, 0xF0);
    ACROSS(next_pair, 0xCC);
    ACROSS(next_lane, 0xAA);
    down_rows(rows);
    __m128 low[4];
#pragma GCC unroll 4
    for (int row = 0; row < 4; row++) low[row] = (__m128)_mm256_castsi256_si128(rows[row]);
    _MM_TRANSPOSE4_PS(low[0], low[1], low[2], low[3]);
#pragma GCC unroll 4
    for (int row = 0; row < 4; row++) _mm_storeu_ps((float *)sorted + 4 * row, low[row]);
}
