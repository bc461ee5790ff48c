/* LRU for a pool, as an append-only log of lookups. An expert is cached if its latest entry is at or after the log's
 * head, and eviction only advances the head. When an expert is looked up again, its old entry's size is set to 0. So hits
 * and misses run the same code, without a branch. */
#include <stdlib.h>

#include "batches.h"

typedef struct {
    uint64_t *bytes; /* by entry */
    uint32_t *keys;  /* by entry */
    uint32_t *entry; /* by key; 0 for none */
    uint32_t head, tail;
} Log;

static Log compacted(Log log, size_t keys) {
    uint32_t tail = 1;
    for (size_t key = 0; key < keys; key++) log.entry[key] = 0;
    for (uint32_t at = log.head; at < log.tail; at++) {
        uint64_t bytes = log.bytes[tail] = log.bytes[at];
        log.entry[log.keys[tail] = log.keys[at]] = tail; /* overwritten later if this entry is outdated */
        tail += bytes != 0;
    }
    log.head = 1;
    log.tail = tail;
    return log;
}

bool pool_lru(Batches batches) {
    size_t keys = pool_experts(&batches), length = 3 * keys + 1024;
    Log log = {calloc(length, sizeof *log.bytes), calloc(length, sizeof *log.keys), calloc(keys, sizeof *log.entry), 1, 1};
    bool enough = log.bytes && log.keys && log.entry;
    uint64_t used = 0, budget = batches.job->budget;
    while (enough && next_batch(&batches)) {
        if (log.tail + batches.count > length) log = compacted(log, keys);
        uint32_t spared = log.tail, hits = 0, first = (uint32_t)first_key(&batches);
        for (size_t each = 0; each < batches.count; each++) {
            uint32_t key = first + batches.ids[each], old = log.entry[key];
            hits += old >= log.head;
            log.bytes[old] = 0;
            log.bytes[log.tail] = batches.size;
            log.keys[log.tail] = key;
            log.entry[key] = log.tail++;
        }
        count_batch(&batches, hits);
        used += (batches.count - hits) * batches.size;
        while (used > budget && log.head < spared) used -= log.bytes[log.head++];
        update_peak(&batches, used);
    }
    free(log.bytes);
    free(log.keys);
    free(log.entry);
    return enough;
}
