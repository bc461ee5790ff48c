/* The engine for any processor. engine.h says what each primitive does. */
#include "scalar.h"

#define KERNEL static inline __attribute__((always_inline))
#define ENTRY
#define ENGINE engine_portable

#define ids_valid scalar_ids_valid
#define read_logits scalar_read_logits

KERNEL void keys_of_scores(const Priority *scores, uint32_t slots, uint32_t *keys) {
    for (size_t slot = 0; slot < slots; slot++) keys[slot] = key_of_score(scores[slot]);
}

KERNEL void lowest_keys(const uint32_t *keys, uint32_t slots, uint32_t n, uint32_t *found) {
    uint32_t floor = 0;
    while (n--) {
        uint32_t lowest = UINT32_MAX;
        for (size_t slot = 0; slot < slots; slot++) lowest = smaller(lowest, keys[slot] - floor);
        *found++ = floor + lowest;
        floor += lowest + 1;
    }
}

KERNEL uint32_t slots_up_to(const uint32_t *keys, uint32_t slots, uint32_t limit, uint32_t *found) {
    uint32_t count = 0;
    for (uint32_t slot = 0; slot < slots; slot++) {
        found[count] = slot;
        count += keys[slot] <= limit;
    }
    return count;
}

#include "engine.h"
