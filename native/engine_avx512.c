/* The engine for x86-64 with the AVX-512 of Ice Lake and Zen 4. engine.h says what each primitive does. */
#include "scalar.h"

#ifdef HAVE_X86_ENGINES
#include <immintrin.h>

#define ENTRY __attribute__((target("avx2,f16c,bmi,bmi2,popcnt,avx512f,avx512vl,avx512bw,avx512vbmi,avx512vpopcntdq,gfni")))
#define KERNEL static inline __attribute__((always_inline)) ENTRY
#define ENGINE engine_avx512

#include "avx2.h"

#define EACH_BYTE 0x0101010101010101ull
#define BY_WORD(value) {value(0), value(1), value(2), value(3), value(4), value(5), value(6), value(7)}
#define EVEN_BYTES(word) (0x0E0C0A0806040200ull + EACH_BYTE * 16 * word)
#define OWN_NUMBER(word) (EACH_BYTE * word)
#define OWN_BIT(word) (EACH_BYTE << word)

static const uint64_t even_bytes[8] = BY_WORD(EVEN_BYTES), own_number[8] = BY_WORD(OWN_NUMBER), own_bit[8] = BY_WORD(OWN_BIT);

/* Checks that up to 64 ids below 512 are distinct, in a sixth of the instructions that comparing all pairs takes.
 *
 * Each id toggles its own bit in a 512-bit set, so a repeated id leaves fewer bits set than there are ids. An id's three
 * octal digits select a word, a byte and a bit. With each digit one-hot encoded, the toggles of eight ids within one
 * word are the product of two 8 x 8 matrices over GF(2), which GFNI computes in one instruction.
 */
KERNEL bool bits_differ(const uint16_t *ids, uint32_t count, uint32_t experts) {
    const __m512i identity = _mm512_set1_epi64((long long)0x8040201008040201ull), even = _mm512_loadu_si512(even_bytes);
    uint64_t present = UINT64_MAX >> (64 - count);
    __m512i first = _mm512_maskz_loadu_epi16((__mmask32)present, ids);
    __m512i second = _mm512_maskz_loadu_epi16((__mmask32)(present >> 32), ids + 32);
    if (_mm512_cmpge_epu16_mask(_mm512_max_epu16(first, second), _mm512_set1_epi16((short)experts))) return false;

    __m512i low = _mm512_permutex2var_epi8(first, even, second);
    __m512i high = _mm512_permutex2var_epi8(_mm512_srli_epi16(first, 6), even, _mm512_srli_epi16(second, 6));
    __m512i digits[3] = {
        _mm512_maskz_permutexvar_epi8(present, low, identity),
        _mm512_permutexvar_epi8(low, _mm512_loadu_si512(own_bit)),
        _mm512_shuffle_epi8(identity, high),
    };
    /* Transposed: byte v of [digit][eight] says which of those eight ids have the value v in that digit. */
    _Alignas(64) long long having[3][8];
    for (int digit = 0; digit < 3; digit++)
        _mm512_store_si512(having[digit], _mm512_gf2p8affine_epi64_epi8(identity, digits[digit], 0));
    __asm__("" : "+m"(having)); /* a broadcast from memory is cheaper than one from a register */

    __m512i set = _mm512_setzero_si512();
    for (int eight = 0; eight < 8; eight++) {
        __m512i in_word = _mm512_shuffle_epi8(_mm512_set1_epi64(having[2][eight]), _mm512_loadu_si512(own_number));
        set ^= _mm512_gf2p8affine_epi64_epi8(in_word & _mm512_set1_epi64(having[1][eight]), _mm512_set1_epi64(having[0][eight]), 0);
    }
    __m128i bits = _mm_sad_epu8(_mm512_cvtepi64_epi8(_mm512_popcnt_epi64(set)), _mm_setzero_si128());
    return (uint32_t)_mm_cvtsi128_si32(bits) == count;
}

KERNEL bool ids_valid(Work *work, const uint16_t *ids, uint32_t count, uint32_t experts) {
    if (count < 8 || count > 64 || experts > 512) return pairs_differ(work, ids, count, experts);
    return bits_differ(ids, count, experts);
}

KERNEL __mmask16 read_sixteen_logits(__mmask16 ordered, const uint16_t *halves, float *logits) {
    __m512 these = _mm512_cvtph_ps(load(halves));
    _mm512_storeu_ps(logits, these);
    return _mm512_mask_cmp_ps_mask(ordered, these, _mm512_cvtph_ps(load(halves + 1)), _CMP_GE_OQ);
}

KERNEL bool read_logits(const uint16_t *halves, uint32_t count, float *logits) {
    __mmask16 ordered = 0xFFFF;
    size_t rank = 0;
    for (; rank + 16 < count; rank += 16) ordered = read_sixteen_logits(ordered, halves + rank, logits + rank);
    __mmask16 left = (__mmask16)(0xFFFFu >> (rank + 16 - count)), followed = left >> 1;
    __m512 last = _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(left, halves + rank));
    __m512 after = _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(followed, halves + rank + 1));
    _mm512_storeu_ps(logits + rank, last);
    return (ordered == 0xFFFF) & !_mm512_mask_cmp_ps_mask(followed, last, after, _CMP_NGE_UQ) & finite_half(halves[0]) &
           finite_half(halves[count - 1]);
}

KERNEL void keys_of_scores(const Priority *scores, uint32_t slots, uint32_t *keys) {
    const __m512i high_words = _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    for (const Priority *end = scores + slots; scores < end; scores += 32, keys += 32) {
        _mm512_storeu_si512(keys, _mm512_permutex2var_epi32(_mm512_loadu_si512(scores), high_words, _mm512_loadu_si512(scores + 8)));
        _mm512_storeu_si512(keys + 16, _mm512_permutex2var_epi32(_mm512_loadu_si512(scores + 16), high_words, _mm512_loadu_si512(scores + 24)));
    }
}

KERNEL __m512i lowest_lane(__m512i keys) {
    keys = _mm512_min_epu32(keys, _mm512_shuffle_i32x4(keys, keys, 0x4E));
    keys = _mm512_min_epu32(keys, _mm512_shuffle_i32x4(keys, keys, 0xB1));
    keys = _mm512_min_epu32(keys, _mm512_shuffle_epi32(keys, 0x4E));
    return _mm512_min_epu32(keys, _mm512_shuffle_epi32(keys, 0xB1));
}

/* Keeps the DEPTH lowest keys of each lane in sorted order, and repeatedly takes the lowest over all lanes. When a
   lane has none left, it scans again with the last key found as a floor: subtracting the floor makes the keys already
   found wrap around to huge unsigned values. */
#define DEPTH 3
KERNEL void lowest_keys(const uint32_t *restrict keys, uint32_t slots, uint32_t n, uint32_t *restrict found) {
    const __m512i top = _mm512_set1_epi32(-1);
    __m512i less = _mm512_setzero_si512(); /* minus the floor */
    for (;;) {
        __m512i lanes[DEPTH] = {top, top, top}, lowest;
        for (const uint32_t *first = keys; first < keys + slots; first += 32) {
            __m512i a = _mm512_add_epi32(less, _mm512_loadu_si512(first)), b = _mm512_add_epi32(less, _mm512_loadu_si512(first + 16));
            __m512i low = _mm512_min_epu32(a, b), high = _mm512_max_epu32(a, b);
            __m512i loser = _mm512_max_epu32(lanes[0], low), second = _mm512_min_epu32(lanes[1], high);
            lanes[0] = _mm512_min_epu32(lanes[0], low);
            lanes[1] = _mm512_min_epu32(loser, second);
            lanes[2] = _mm512_min_epu32(lanes[2], _mm512_max_epu32(loser, second));
        }
        do {
            lowest = lowest_lane(lanes[0]);
            __mmask16 taken = _mm512_cmpeq_epi32_mask(lanes[0], lowest);
            *found++ = (uint32_t)_mm_cvtsi128_si32(_mm512_castsi512_si128(_mm512_sub_epi32(lowest, less)));
            if (!--n) return;
            lanes[0] = _mm512_mask_mov_epi32(lanes[0], taken, lanes[1]);
            lanes[1] = _mm512_mask_mov_epi32(lanes[1], taken, lanes[2]);
            lanes[2] = _mm512_mask_mov_epi32(lanes[2], taken, top);
        } while (!_mm512_cmpeq_epi32_mask(lanes[0], top));
        less = ~_mm512_sub_epi32(lowest, less);
    }
}

KERNEL uint32_t slots_up_to(const uint32_t *keys, uint32_t slots, uint32_t limit, uint32_t *found) {
    const __m512i limits = _mm512_set1_epi32((int)limit);
    __m512i numbers = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    size_t count = 0;
    for (size_t first = 0; first < slots; first += 32) {
        for (size_t slot = first; slot < first + 32; slot += 16, numbers = _mm512_add_epi32(numbers, _mm512_set1_epi32(16))) {
            __mmask16 low = _mm512_cmpge_epu32_mask(limits, _mm512_loadu_si512(keys + slot));
            _mm512_storeu_si512(found + count, _mm512_mask_compress_epi32(numbers, low, numbers));
            count += (size_t)_mm_popcnt_u32(low);
        }
    }
    return (uint32_t)count;
}

#include "engine.h"
#endif
